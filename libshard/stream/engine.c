/* Workers take the tiles' numbers from one counter. A tile that needs a turn waits in a window,
 * from which the calling thread takes the tiles in order. One lock guards the counter and the
 * window, and no step runs under it. After a failure the turns still pass, with their steps left
 * out, so that no worker waits for ever. */
#include "stream/engine.h"

#include "base/clock.h"
#include "base/memory.h"
#include "cpu/paths.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#define REPORT_INTERVAL 0.1

typedef struct engine engine;

typedef struct {
    engine *engine;
    pthread_t thread;
    void *buffers[CS_TILE_BUFFERS];
} worker;

typedef struct {
    cs_tile tile;
    bool is_ready; /* its `work` is over, and its turn is not */
} waiting_tile;

struct engine {
    const cs_job *job;
    worker *workers;
    int worker_count;

    /* No more than `window` tiles are begun and yet to have their turn. */
    int window;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t caller_wakes, turn_passed, all_idle;
    waiting_tile *waiting; /* by the tile's number, modulo the window */
    int64_t next, end, turn;
    int running, busy;
    uint64_t done, last_pause; /* in bytes */
    cs_status status;
    char message[CS_MESSAGE_SIZE];
};

/* The functions from here to `supervise` hold the lock, except while they call out. */

static void record(engine *self, cs_status status) {
    if (status == CS_OK || self->status != CS_OK)
        return;
    self->status = status;
    snprintf(self->message, sizeof self->message, "%s", cs_last_error());
    if (self->job->abandon)
        self->job->abandon(self->job->state);
}

static void run_step(engine *self, cs_tile_fn *step, cs_tile *tile) {
    if (!step || self->status != CS_OK)
        return;
    pthread_mutex_unlock(&self->lock);
    cs_status status = step(self->job->state, tile);
    pthread_mutex_lock(&self->lock);
    record(self, status);
}

static void ask_for_turn(engine *self, const cs_tile *tile, int64_t number) {
    self->waiting[number % self->window] = (waiting_tile){*tile, true};
    if (number == self->turn)
        pthread_cond_signal(&self->caller_wakes);
    while (!self->job->ring && self->turn <= number)
        pthread_cond_wait(&self->turn_passed, &self->lock);
}

static void do_next_tile(engine *self, const worker *me) {
    const cs_job *job = self->job;
    int64_t number = self->next++;
    cs_tile tile = {.buffer_size = job->tiling->budget.tile_size};
    tile.range = cs_tiling_find(&tile.item, job->tiling, number);
    memcpy(tile.buffers, me->buffers, sizeof tile.buffers);
    if (job->ring) {
        tile.slot = (int)(number % job->ring->slots);
        tile.buffers[0] = job->ring->memory + (size_t)tile.slot * tile.buffer_size;
    }
    run_step(self, job->work, &tile);
    if (job->in_turn)
        ask_for_turn(self, &tile, number);
    run_step(self, job->after_turn, &tile);
    self->done += cs_tiling_bytes_before(job->tiling, number + 1) -
                  cs_tiling_bytes_before(job->tiling, number);
}

static bool is_pause_due(const engine *self) {
    const cs_job *job = self->job;
    return job->pause && cs_tiling_bytes_before(job->tiling, self->next) > self->last_pause &&
           cs_tiling_bytes_before(job->tiling, self->next + 1) >
               self->last_pause + job->bytes_between_pauses;
}

static void run_pause(engine *self) {
    pthread_mutex_unlock(&self->lock);
    cs_status status = self->job->pause(self->job->state, self->next);
    pthread_mutex_lock(&self->lock);
    record(self, status);
    self->last_pause = cs_tiling_bytes_before(self->job->tiling, self->next);
}

static void *work(void *argument) {
    worker *me = argument;
    engine *self = me->engine;
    pthread_mutex_lock(&self->lock);
    while (self->status == CS_OK && self->next < self->end) {
        if (self->job->ring && self->next - self->turn == self->window) {
            pthread_cond_wait(&self->turn_passed, &self->lock);
            continue;
        }
        bool pauses = is_pause_due(self);
        if (pauses && self->busy > 0) {
            pthread_cond_wait(&self->all_idle, &self->lock);
            continue;
        }
        self->busy++;
        if (pauses)
            run_pause(self);
        else
            do_next_tile(self, me);
        if (--self->busy == 0)
            pthread_cond_broadcast(&self->all_idle);
    }
    self->running--;
    pthread_cond_broadcast(&self->turn_passed); /* those that wait for a slot need none now */
    pthread_cond_signal(&self->caller_wakes);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static bool give_turn(engine *self) {
    waiting_tile *first = &self->waiting[self->turn % self->window];
    if (!first->is_ready)
        return false;
    run_step(self, self->job->in_turn, &first->tile);
    first->is_ready = false;
    self->turn++;
    /* One slot has come free, which any worker can take; but a turn is one worker's own. */
    (self->job->ring ? pthread_cond_signal : pthread_cond_broadcast)(&self->turn_passed);
    return true;
}

static bool is_over(const engine *self) {
    return self->running == 0 && (!self->job->in_turn || self->turn == self->next);
}

static void report(engine *self, const cs_context *context, uint64_t total) {
    uint64_t done = self->done;
    pthread_mutex_unlock(&self->lock);
    cs_status status = cs_progress(context, self->job->activity, done, total);
    pthread_mutex_lock(&self->lock);
    record(self, status);
}

static void supervise(engine *self, const cs_context *context, uint64_t total) {
    for (double due = 0; !is_over(self);) {
        if (cs_now() >= due) {
            report(self, context, total);
            due = cs_now() + REPORT_INTERVAL;
        } else if (!give_turn(self)) {
            struct timespec until = cs_timespec(due);
            pthread_cond_clockwait(&self->caller_wakes, &self->lock, CLOCK_MONOTONIC, &until);
        }
    }
    if (self->status == CS_OK)
        report(self, context, total);
}

static cs_status start_worker(engine *self, cs_device *device, int number) {
    worker *me = &self->workers[number];
    *me = (worker){.engine = self};
    for (int i = self->job->ring ? 1 : 0; i < CS_TILE_BUFFERS; i++)
        CS_TRY(device->kernels->alloc_pinned(device, &me->buffers[i],
                                             self->job->tiling->budget.tile_size));
    errno = pthread_create(&me->thread, NULL, work, me);
    if (errno != 0)
        return cs_fail_errno("cannot start a thread");
    self->running++;
    return CS_OK;
}

cs_status cs_stream(const cs_job *job, const cs_context *context) {
    assert(!job->ring || !job->after_turn);
    const cs_tiling *tiling = job->tiling;
    cs_range share = job->share ? *job->share : (cs_range){0, tiling->tiles};
    cs_device *device = job->device ? job->device : cs_cpu_device();
    engine self = {.job = job,
                   .worker_count = (int)CS_MIN(tiling->budget.threads, cs_range_length(share)),
                   .window =
                       job->ring ? job->ring->slots - job->ring->held : tiling->budget.threads,
                   .lock = PTHREAD_MUTEX_INITIALIZER,
                   .caller_wakes = PTHREAD_COND_INITIALIZER,
                   .turn_passed = PTHREAD_COND_INITIALIZER,
                   .all_idle = PTHREAD_COND_INITIALIZER,
                   .next = share.begin,
                   .end = share.end,
                   .turn = share.begin};
    CS_TRY(CS_NEW(self.waiting, self.window));

    pthread_mutex_lock(&self.lock);
    record(&self, CS_NEW(self.workers, self.worker_count));
    for (int i = 0; i < self.worker_count && self.status == CS_OK; i++)
        record(&self, start_worker(&self, device, i));
    int started = self.running;
    supervise(&self, context,
              cs_tiling_bytes_before(tiling, share.end) -
                  cs_tiling_bytes_before(tiling, share.begin));
    pthread_mutex_unlock(&self.lock);

    for (int i = 0; self.workers && i < self.worker_count; i++) {
        if (i < started)
            pthread_join(self.workers[i].thread, NULL);
        for (int b = 0; b < CS_TILE_BUFFERS; b++)
            device->kernels->free_pinned(device, self.workers[i].buffers[b]);
    }
    free(self.workers);
    free(self.waiting);
    return self.status == CS_OK ? CS_OK : cs_fail(self.status, "%s", self.message);
}
