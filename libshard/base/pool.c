/* The caller posts a loop and works on it too. Each worker that wakes in time joins in, and all
 * take ranges from one atomic counter until none is left. The caller then closes the loop to
 * latecomers and waits for the active workers. Both waits spin briefly before they sleep, since the
 * next loop usually follows at once. */
#include "base/pool.h"

#include "base/clock.h"
#include "base/memory.h"

#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>

#define SPIN_SECONDS 30e-6 /* about what it costs to sleep and be woken */

typedef struct {
    cs_pool *pool;
    pthread_t thread;
    void *scratch;
} worker;

typedef struct {
    int64_t count, grain;
    cs_range_fn *work;
    const void *job;
    _Atomic int64_t next;
} loop;

struct cs_pool {
    worker *workers; /* the first is the caller */
    int threads;

    pthread_mutex_t lock; /* guards what follows; the atomics may be read without it */
    pthread_cond_t posted, idle;
    loop *open;         /* the loop that has ranges to give, if any */
    atomic_uint posts;  /* of loops, and of the order to stop */
    atomic_uint active; /* workers inside the loop, without the caller */
    bool stopping;
};

static void take_ranges(loop *shared, void *scratch) {
    int64_t start;
    while ((start = atomic_fetch_add(&shared->next, shared->grain)) < shared->count)
        shared->work(shared->job, start, CS_MIN(start + shared->grain, shared->count), scratch);
}

static bool may_spin(double since) {
    return cs_now() - since < SPIN_SECONDS;
}

static void *run_worker(void *argument) {
    const worker *me = argument;
    cs_pool *pool = me->pool;
    unsigned seen = 0;
    for (bool stopping = false; !stopping;) {
        for (double since = cs_now(); pool->posts == seen && may_spin(since);)
            continue;
        pthread_mutex_lock(&pool->lock);
        while (pool->posts == seen)
            pthread_cond_wait(&pool->posted, &pool->lock);
        seen = pool->posts;
        stopping = pool->stopping;
        loop *shared = pool->open;
        if (shared) {
            pool->active++;
            pthread_mutex_unlock(&pool->lock);
            take_ranges(shared, me->scratch);
            pthread_mutex_lock(&pool->lock);
            if (--pool->active == 0)
                pthread_cond_signal(&pool->idle);
        }
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

/* With no loop, this is the order to stop. */
static void post(cs_pool *pool, loop *shared) {
    pthread_mutex_lock(&pool->lock);
    pool->open = shared;
    pool->stopping = !shared;
    pool->posts++;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->posted);
}

/* Waits only for the threads that joined the loop: one that got no core holds nothing up. */
static void close_loop(cs_pool *pool) {
    for (double since = cs_now(); pool->active > 0 && may_spin(since);)
        continue;
    pthread_mutex_lock(&pool->lock);
    pool->open = NULL;
    while (pool->active > 0)
        pthread_cond_wait(&pool->idle, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

void cs_pool_run(cs_pool *pool, int64_t count, int64_t grain, cs_range_fn *work, const void *job) {
    assert(grain > 0 || count == 0);
    loop shared = {.count = count, .grain = grain, .work = work, .job = job};
    bool alone = pool->threads == 1 || count <= grain;
    if (!alone)
        post(pool, &shared);
    take_ranges(&shared, pool->workers[0].scratch);
    if (!alone)
        close_loop(pool);
}

/* A thread inherits the signal mask, so it is born with the signals blocked. */
static int start_thread(worker *added) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&added->thread, NULL, run_worker, added);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

static cs_status add_worker(cs_pool *pool, size_t scratch_size) {
    worker *added = &pool->workers[pool->threads];
    added->pool = pool;
    if (posix_memalign(&added->scratch, 64, CS_MAX(scratch_size, 1)) != 0)
        return cs_out_of_memory();
    int error = pool->threads > 0 ? start_thread(added) : 0;
    if (error) {
        free(added->scratch);
        errno = error;
        return cs_fail_errno("cannot start thread %d", pool->threads + 1);
    }
    pool->threads++;
    return CS_OK;
}

cs_status cs_pool_open(cs_pool **pool, int threads, size_t scratch_size) {
    cs_pool *made;
    *pool = NULL;
    CS_TRY(CS_NEW(made, 1));
    pthread_mutex_init(&made->lock, NULL);
    pthread_cond_init(&made->posted, NULL);
    pthread_cond_init(&made->idle, NULL);
    threads = CS_MAX(threads, 1);
    cs_status status = CS_NEW(made->workers, threads);
    while (status == CS_OK && made->threads < threads)
        status = add_worker(made, scratch_size);
    if (status == CS_OK)
        *pool = made;
    else
        cs_pool_close(made);
    return status;
}

void cs_pool_close(cs_pool *pool) {
    if (!pool)
        return;
    post(pool, NULL);
    for (int i = 0; i < pool->threads; i++) {
        if (i > 0)
            pthread_join(pool->workers[i].thread, NULL);
        free(pool->workers[i].scratch);
    }
    pthread_cond_destroy(&pool->idle);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool->workers);
    free(pool);
}

int cs_pool_threads(const cs_pool *pool) {
    return pool->threads;
}

typedef struct {
    cs_item_fn *work;
    void *user;
    _Atomic cs_status status;
    char message[CS_MESSAGE_SIZE];
} fallible_loop;

static void do_item(const void *job, int64_t start, int64_t end, void *scratch) {
    (void)end, (void)scratch;
    fallible_loop *self = (fallible_loop *)job;
    cs_status none = CS_OK;
    cs_status status = self->status == CS_OK ? self->work(self->user, (size_t)start) : CS_OK;
    if (status != CS_OK && atomic_compare_exchange_strong(&self->status, &none, status))
        snprintf(self->message, sizeof self->message, "%s", cs_last_error());
}

cs_status cs_for_each(size_t count, int threads, cs_item_fn *work, void *user) {
    if (count <= 1)
        return count == 1 ? work(user, 0) : CS_OK;
    cs_pool *pool;
    CS_TRY(cs_pool_open(&pool, (int)CS_MIN((size_t)threads, count), 64));
    fallible_loop self = {work, user, .status = CS_OK};
    cs_pool_run(pool, (int64_t)count, 1, do_item, &self);
    cs_pool_close(pool);
    cs_status status = self.status;
    return status == CS_OK ? CS_OK : cs_fail(status, "%s", self.message);
}
