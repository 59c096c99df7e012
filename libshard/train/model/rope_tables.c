/* RoPE's cosines and sines. A table usually has a row for each position, and is filled once. But
 * dynamic and longrope choose their frequencies by the length of the sequence, and a record must
 * get those that it would get alone. The table then has a row for each token, and is filled for
 * each pass. */
#include "train/model/modules.h"

#include "base/memory.h"

#include <string.h>

/* A record is taken to end with its last token that counts, since padding is not set apart. */
static void fill_by_record(float *table, const cs_rope *rope, const cs_pass *pass) {
    int64_t tokens = pass->memory->tokens;
    memset(table, 0, cs_dtype_bytes(CS_F32, tokens * rope->width));
    for (int64_t first = 0, end = 0; first < tokens; first = end) {
        int64_t length = 0;
        for (; end < tokens && (end == first || pass->host_positions[end] > 0); end++)
            if (pass->host_targets[end] != CS_NO_TARGET)
                length = end - first + 2; /* a target is the token after its input */
        cs_rope_fill(table + first * rope->width, rope, CS_MIN(length, end - first));
    }
}

/* `values` is pinned memory. */
static cs_status upload_and_free(cs_device *device, void *place, void *values, size_t size) {
    cs_status status = device->kernels->upload(device, place, values, size);
    if (status == CS_OK)
        status = device->kernels->finish(device);
    device->kernels->free_pinned(device, values);
    return status;
}

static cs_status upload_table(const cs_pass *pass, float *place, const cs_rope *rope) {
    const cs_activations *memory = pass->memory;
    cs_device *device = pass->groups->device;
    if (!place)
        return CS_OK;
    size_t size =
        cs_dtype_bytes(CS_F32, (memory->rope_rows ? memory->tokens : memory->length) * rope->width);
    void *table;
    CS_TRY(device->kernels->alloc_pinned(device, &table, size));
    if (memory->rope_rows)
        fill_by_record(table, rope, pass);
    else
        cs_rope_fill(table, rope, memory->length);
    return upload_and_free(device, place, table, size);
}

static cs_status upload_tables(const cs_pass *pass) {
    const cs_architecture *architecture = &pass->network->architecture;
    CS_TRY(upload_table(pass, pass->memory->rope_table, &architecture->rope));
    return upload_table(pass, pass->memory->windowed_rope_table, &architecture->windowed_rope);
}

cs_status cs_rope_start(const cs_network *network, const cs_process_groups *groups,
                        const cs_activations *memory) {
    if (!memory->rope_rows)
        return upload_tables(&(cs_pass){.network = network, .groups = groups, .memory = memory});
    size_t size = (size_t)memory->tokens * sizeof(int32_t);
    int32_t *rows;
    CS_TRY(groups->device->kernels->alloc_pinned(groups->device, (void **)&rows, size));
    for (int32_t token = 0; token < memory->tokens; token++)
        rows[token] = token;
    return upload_and_free(groups->device, memory->rope_rows, rows, size);
}

cs_status cs_rope_begin_pass(const cs_pass *pass) {
    if (!pass->memory->rope_rows)
        return CS_OK;
    CS_TRY(cs_process_groups_synchronize(pass->groups));
    return upload_tables(pass);
}
