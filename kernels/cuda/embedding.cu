/* Embedding tables. In backward, the rows that share an id are linked into a chain, and the first
 * of them adds the whole chain to the table. That fixes the order, which atomics would not. */
#include "cuda/gpu.h"
#include "cuda/grid.cuh"

namespace {

/* Linking compares all pairs of rows, so it takes this many at a time. */
constexpr int64_t batch_rows = 4096;

struct chain_link {
    int32_t next; /* 0 at the end */
    bool leads;
};

__device__ inline bool holds(const cs_lookup &lookup, int64_t id) {
    return id >= lookup.first && id < lookup.first + lookup.count;
}

template <cs_dtype dtype> __global__ void embed(void *y, const void *table, cs_lookup lookup) {
    walk<wide<dtype>>(lookup.rows, lookup.width, [&](int64_t row, int64_t column, int64_t left) {
        int64_t id = lookup.ids[row];
        auto values = load<dtype>(holds(lookup, id) ? table : nullptr,
                                  (id - lookup.first) * lookup.width + column, left);
        store(y, row * lookup.width + column, left, values);
    });
}

__global__ void link_rows(chain_link *links, cs_lookup lookup) {
    walk<1>(lookup.rows, [&](int64_t at, int64_t) {
        auto row = static_cast<int32_t>(at);
        int32_t id = lookup.ids[row];
        chain_link own = {0, holds(lookup, id) && id != lookup.frozen};
#pragma unroll 16
        for (auto other = static_cast<int32_t>(lookup.rows) - 1; other >= 0; other--) {
            bool same = lookup.ids[other] == id;
            own.next = same && other > row ? other : own.next;
            own.leads &= !(same && other < row);
        }
        links[row] = own;
    });
}

template <cs_dtype dtype>
__global__ void add_chains(float *dtable, const void *dy, const chain_link *links,
                           int64_t first_row, cs_lookup lookup) {
    constexpr int length = wide<dtype>;
    walk<length>(lookup.rows, lookup.width, [&](int64_t row, int64_t column, int64_t left) {
        if (!links[row].leads)
            return;
        int64_t at = (lookup.ids[row] - lookup.first) * lookup.width + column;
        auto old = load<CS_F32, length>(dtable, at, left);
        float sum[length] = {};
        do {
            auto values = load<dtype>(dy, (first_row + row) * lookup.width + column, left);
            row = links[row].next;
            for (int i = 0; i < length; i++)
                sum[i] += values[i];
        } while (row != 0);
        for (int i = 0; i < length; i++)
            sum[i] += old[i];
        store<CS_F32>(dtable, at, left, sum);
    });
}

} // namespace

cs_status cs_cuda_embed(cs_device *device, void *y, const void *table, const cs_lookup *lookup) {
    cudaLaunchConfig_t grid = walk_grid(lookup->rows, lookup->width, lookup->dtype, device);
    return LAUNCH("an embedding", grid, FOR_DTYPE(embed, lookup->dtype), y, table, *lookup);
}

cs_status cs_cuda_embed_backward(cs_device *device, float *dtable, const void *dy,
                                 const cs_lookup *lookup) {
    auto *links = static_cast<chain_link *>(scratch_of(device));
    for (int64_t row = 0; row < lookup->rows; row += batch_rows) {
        cs_lookup batch = *lookup;
        batch.ids += row;
        batch.rows = std::min(batch_rows, lookup->rows - row);
        cudaLaunchConfig_t grid = grid_for(batch.rows + block_threads - 1, 1, device);
        CS_TRY(LAUNCH("an embedding's backward", grid, link_rows, links, batch));
        grid = walk_grid(batch.rows, batch.width, batch.dtype, device);
        CS_TRY(LAUNCH("an embedding's backward", grid, FOR_DTYPE(add_chains, batch.dtype), dtable,
                      dy, links, row, batch));
    }
    return CS_OK;
}
