#include "cpu/parallel.h"

#include "cpu/footprint.h"

#include <unistd.h>

#if defined(__x86_64__)

#include <xmmintrin.h>

#define FLUSH_SUBNORMALS 0x8040 /* MXCSR: flush to zero, and denormals are zero */

static uint64_t float_mode(void) {
    return _mm_getcsr();
}

static void set_float_mode(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}

#else /* elsewhere they stay */

#define FLUSH_SUBNORMALS 0

static uint64_t float_mode(void) {
    return 0;
}

static void set_float_mode(uint64_t mode) {
    (void)mode;
}

#endif

typedef struct {
    cs_range_fn *work;
    const void *job;
} wrapped_work;

static void work_without_subnormals(const void *job, int64_t start, int64_t end, void *scratch) {
    const wrapped_work *wrapped = job;
    uint64_t before = float_mode();
    set_float_mode(before | FLUSH_SUBNORMALS);
    wrapped->work(wrapped->job, start, end, scratch);
    set_float_mode(before);
}

void cs_parallel(cs_device *device, int64_t count, int64_t grain, cs_range_fn *work,
                 const void *job) {
    cs_pool_run(device->stream, count, grain, work_without_subnormals, &(wrapped_work){work, job});
}

#define ALIGNMENT 16   /* a cache line of floats, so that threads seldom share one */
#define LEAST_SIDE 192 /* with smaller tiles, packing takes over a quarter of the time */
#define PACKING 24     /* what packing a value costs, in multiplications */

static int64_t processors;

/* All that are online, not those that this process may use: launchers change that. */
static void count_processors(void) {
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    processors = CS_MIN(CS_MAX(online, 1), CS_CPU_MOST_THREADS);
}

/* For a unit of depth, with all processors at work. */
static double time_taken(cs_extent output, cs_extent tiles) {
    double height = (double)output.rows / (double)tiles.rows;
    double width = (double)output.columns / (double)tiles.columns;
    int64_t rounds = CS_CEIL_DIV(tiles.rows * tiles.columns, processors);
    return (double)rounds * (height * width + PACKING * (height + width));
}

cs_extent cs_count_tiles(cs_extent output, cs_extent largest) {
    static pthread_once_t counted = PTHREAD_ONCE_INIT;
    pthread_once(&counted, count_processors);
    cs_extent fewest = {CS_CEIL_DIV(output.rows, largest.rows),
                        CS_CEIL_DIV(output.columns, largest.columns)};
    cs_extent most = {CS_MIN(output.rows / LEAST_SIDE, fewest.rows + processors - 1),
                      CS_MIN(output.columns / LEAST_SIDE, fewest.columns + processors - 1)};
    cs_extent best = fewest, tiles;
    for (tiles.rows = fewest.rows; tiles.rows <= CS_MAX(most.rows, fewest.rows); tiles.rows++)
        for (tiles.columns = fewest.columns; tiles.columns <= CS_MAX(most.columns, fewest.columns);
             tiles.columns++)
            if (time_taken(output, tiles) < time_taken(output, best))
                best = tiles;
    return best;
}

int64_t cs_tile_start(int64_t size, int64_t count, int64_t number) {
    int64_t start = CS_CEIL_DIV(size, ALIGNMENT) * number / count * ALIGNMENT;
    return CS_MIN(start, size);
}
