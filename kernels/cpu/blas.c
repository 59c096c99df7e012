#include "cpu/blas.h"

#include "base/memory.h"

#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#define LIBRARY "libopenblas.so.0"

/* From the CBLAS standard. */
enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 };
typedef void sgemm_fn(int order, int a_form, int b_form, int rows, int columns, int depth,
                      float alpha, const float *a, int a_stride, const float *b, int b_stride,
                      float beta, float *out, int out_stride);

static sgemm_fn *sgemm;
static const char *(*configuration)(void);

static cs_status find_function(void *function_address, void *library, const char *name) {
    void *symbol = dlsym(library, name);
    if (!symbol)
        return cs_fail(CS_UNSUPPORTED, LIBRARY " lacks %s; install a build with CBLAS", name);
    memcpy(function_address, &symbol, sizeof symbol);
    return CS_OK;
}

static cs_status load(void) {
    void (*set_threads)(int), *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return cs_fail(CS_UNSUPPORTED,
                       "computing on a CPU needs OpenBLAS: %s; install it (libopenblas-dev on "
                       "Debian and Ubuntu), or add its folder to LD_LIBRARY_PATH",
                       dlerror());
    CS_TRY(find_function(&configuration, library, "openblas_get_config"));
    if (strstr(configuration(), "USE64BITINT"))
        return cs_fail(CS_UNSUPPORTED,
                       LIBRARY " takes 64-bit integers; install a build with 32-bit ones");
    CS_TRY(find_function(&set_threads, library, "openblas_set_num_threads"));
    set_threads(1); /* our own threads share the work, in a way that keeps results exact */
    return find_function(&sgemm, library, "cblas_sgemm");
}

cs_status cs_blas_load(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    cs_status status = sgemm ? CS_OK : load();
    pthread_mutex_unlock(&lock);
    return status;
}

const char *cs_blas_configuration(void) {
    return configuration();
}

cs_status cs_blas_check_size(int64_t size) {
    if (size > INT_MAX)
        return cs_fail(CS_UNSUPPORTED, "a matrix %" PRId64 " wide is more than OpenBLAS takes",
                       size);
    return CS_OK;
}

/* A lone row may come with any stride, but OpenBLAS wants one that covers it. */
static int stride_of(cs_operand operand, int64_t rows, int64_t columns) {
    int64_t stored_width = operand.transposed ? rows : columns;
    return (int)CS_MAX(operand.stride, stored_width);
}

static void multiply_in_loops(const cs_gemm *product) {
    const float *a = product->a.data, *b = product->b.data;
    int64_t a_down = product->a.transposed ? 1 : product->a.stride;
    int64_t a_across = product->a.transposed ? product->a.stride : 1;
    int64_t b_down = product->b.transposed ? 1 : product->b.stride;
    int64_t b_across = product->b.transposed ? product->b.stride : 1;
    for (int64_t row = 0; row < product->rows; row++) {
        float *restrict out = product->out + row * product->out_stride;
        if (!product->accumulate)
            memset(out, 0, (size_t)product->columns * sizeof *out);
        for (int64_t k = 0; k < product->depth; k++) {
            float factor = product->scale * a[row * a_down + k * a_across];
            for (int64_t column = 0; column < product->columns; column++)
                out[column] += factor * b[k * b_down + column * b_across];
        }
    }
}

void cs_blas_multiply(const cs_gemm *product) {
    if (!sgemm) {
        multiply_in_loops(product);
        return;
    }
    cs_operand a = product->a, b = product->b;
    int64_t rows = product->rows, columns = product->columns, depth = product->depth;
    sgemm(ROW_MAJOR, a.transposed ? TRANSPOSED : AS_STORED, b.transposed ? TRANSPOSED : AS_STORED,
          (int)rows, (int)columns, (int)depth, product->scale, a.data, stride_of(a, rows, depth),
          b.data, stride_of(b, depth, columns), product->accumulate ? 1 : 0, product->out,
          (int)CS_MAX(product->out_stride, columns));
}
