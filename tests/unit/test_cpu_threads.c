/* The CPU's operations give the same bits on any number of threads. */
#include "base/memory.h"
#include "cpu/cast.h"
#include "cpu/paths.h"
#include "operations.h"
#include "support.h"

#include <string.h>

/* Large enough for several tiles and ranges, and no multiple of any of them. */
enum { LENGTH = 330, HEADS = 4, KV_HEADS = 2, HEAD_SIZE = 20, WIDTH = 835, COUNT = LENGTH * WIDTH };

/* Each array has room for COUNT floats. */
typedef struct {
    float x[COUNT], y[COUNT], z[COUNT]; /* in the dtype under test */
    float wide[COUNT];
    float out[3][COUNT], sums[3][COUNT];
    int32_t ids[LENGTH];
    double squares;
} arrays;

typedef void scenario(cs_device *device, cs_dtype dtype, arrays *data);

static void fill(arrays *data, cs_dtype dtype) {
    float *inputs[] = {data->x, data->y, data->z};
    for (uint32_t which = 0; which < CS_LENGTH(inputs); which++) {
        for (uint32_t i = 0; i < COUNT; i++)
            data->wide[i] = (float)cs_random32(cs_random(1, which), i) * 0x1p-31f - 1;
        cs_cast(inputs[which], dtype, data->wide, CS_F32, COUNT, false, &(cs_cast_counts){0});
    }
    for (uint32_t i = 0; i < LENGTH; i++)
        data->ids[i] = (int32_t)(cs_random32(2, i) % 7);
}

static void run(scenario *operations, arrays *data, cs_math_path path, cs_dtype dtype,
                int threads) {
    cs_device *device;
    assert_ok(cs_cpu_open(&device, path, threads));
    operations(device, dtype, data);
    device->kernels->close(device);
}

static bool same_bits(const void *a, const void *b) {
    return memcmp(a, b, sizeof(arrays)) == 0;
}

static void compare_thread_counts(scenario *operations) {
    static arrays inputs, alone, together;
    static const cs_dtype dtypes[] = {CS_F32, CS_BF16};
    for (size_t d = 0; d < CS_LENGTH(dtypes); d++) {
        fill(&inputs, dtypes[d]);
        for (cs_math_path path = 0; path < CS_MATH_PATHS; path++) {
            if (!cs_math_path_available(path))
                continue;
            memcpy(&alone, &inputs, sizeof inputs);
            run(operations, &alone, path, dtypes[d], 1);
            cr_assert(!same_bits(&alone, &inputs));
            for (int threads = 2; threads <= 5; threads += 3) {
                memcpy(&together, &inputs, sizeof inputs);
                run(operations, &together, path, dtypes[d], threads);
                cr_assert(same_bits(&alone, &together), "path %d, %s, %d threads", path,
                          cs_dtype_name(dtypes[d]), threads);
            }
        }
    }
}

static void products(cs_device *device, cs_dtype dtype, arrays *data) {
    for (int form = 0; form < 3; form++) {
        bool a_transposed = form == 2, b_transposed = form == 1;
        cs_matmul product = {
            .dtype = dtype,
            .rows = LENGTH,
            .columns = WIDTH,
            .depth = LENGTH,
            .out = data->out[form],
            .out_dtype = a_transposed ? CS_F32 : dtype,
            .out_stride = WIDTH,
            .a = {data->x, LENGTH, a_transposed},
            .b = {data->y, b_transposed ? LENGTH : WIDTH, b_transposed},
            .bias = form == 0 ? data->z : NULL,
            .accumulate = a_transposed,
        };
        assert_ok(device->math->matmul(device, &product));
    }
}

Test(cpu_threads, products) {
    compare_thread_counts(products);
}

/* Five threads are too many for two KV heads, so the backward pass takes its other way. */
static void attend(cs_device *device, cs_dtype dtype, arrays *data, int64_t window) {
    cs_attention attention = {
        .dtype = dtype,
        .samples = 1,
        .length = LENGTH,
        .heads = HEADS,
        .kv_heads = KV_HEADS,
        .head_size = HEAD_SIZE,
        .window = window,
        .scale = 1,
        .dropout = {.rate = 0.1f, .key = 3},
        .q = data->x,
        .k = data->y,
        .v = data->z,
        .q_stride = HEADS * HEAD_SIZE,
        .kv_stride = KV_HEADS * HEAD_SIZE,
        .out = data->sums[0],
        .log_sums = data->sums[1],
    };
    assert_ok(device->math->attend(device, &attention));
    assert_ok(device->math->attend_backward(device, data->out[0], data->out[1], data->out[2],
                                            data->y, &attention));
}

static void full_attention(cs_device *device, cs_dtype dtype, arrays *data) {
    attend(device, dtype, data, 0);
}

static void windowed_attention(cs_device *device, cs_dtype dtype, arrays *data) {
    attend(device, dtype, data, 37);
}

Test(cpu_threads, attention) {
    compare_thread_counts(full_attention);
    compare_thread_counts(windowed_attention);
}

static void reductions(cs_device *device, cs_dtype dtype, arrays *data) {
    const cs_math *math = device->math;
    cs_norm norm = {.dtype = dtype,
                    .rows = LENGTH,
                    .width = WIDTH,
                    .epsilon = 1e-5f,
                    .x = data->x,
                    .weight = data->z,
                    .statistics = data->out[2]};
    cs_norm_gradients gradients = {
        .x = data->out[1], .weight = data->sums[0], .bias = data->sums[0] + WIDTH};
    cs_lookup lookup = {
        .dtype = dtype, .rows = LENGTH, .width = WIDTH, .ids = data->ids, .count = 7, .frozen = -1};
    assert_ok(math->norm(device, data->out[0], &norm));
    assert_ok(math->norm_backward(device, &gradients, data->y, &norm));
    assert_ok(math->add_rows(device, data->sums[1], data->x, dtype, LENGTH, WIDTH));
    assert_ok(math->embed_backward(device, data->sums[2], data->y, &lookup));
    assert_ok(math->add_squares(device, &data->squares, data->x, dtype, COUNT));
}

Test(cpu_threads, reductions) {
    compare_thread_counts(reductions);
}
