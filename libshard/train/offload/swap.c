#include "train/offload/swap.h"

#include "base/clock.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "storage/file.h"

#include <errno.h>
#include <stdio.h>

#define TICK_SECONDS 0.25

typedef struct {
    void *data;
    int place;
    bool writes;
} transfer;

struct cs_swap {
    cs_file file;
    size_t chunk_size;
    uint32_t *checksums;
    double timeout;
    pthread_t thread;
    bool has_thread, is_stuck;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    transfer *ring;
    size_t depth;
    cs_swap_request asked, done;
    bool closing;
    cs_status failure;
    char message[CS_MESSAGE_SIZE];
};

static cs_status carry_out(cs_swap *self, transfer job) {
    uint64_t offset = (uint64_t)job.place * self->chunk_size;
    if (job.writes) {
        self->checksums[job.place] = cs_crc32c(job.data, self->chunk_size);
        return cs_file_write(&self->file, offset, job.data, self->chunk_size);
    }
    CS_TRY(cs_file_read(&self->file, offset, job.data, self->chunk_size));
    if (cs_crc32c(job.data, self->chunk_size) != self->checksums[job.place])
        return cs_fail(CS_SYSTEM, "%s: a chunk came back changed; suspect the disk",
                       self->file.path);
    return CS_OK;
}

static void *serve(void *argument) {
    cs_swap *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->closing && self->failure == CS_OK) {
        if (self->done == self->asked) {
            pthread_cond_wait(&self->changed, &self->lock);
            continue;
        }
        transfer job = self->ring[self->done % self->depth];
        pthread_mutex_unlock(&self->lock);
        cs_status status = carry_out(self, job);
        pthread_mutex_lock(&self->lock);
        self->failure = status;
        if (status == CS_OK)
            self->done++;
        else
            snprintf(self->message, sizeof self->message, "%s", cs_last_error());
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static cs_swap_request ask(cs_swap *self, transfer job) {
    pthread_mutex_lock(&self->lock);
    self->ring[self->asked % self->depth] = job;
    cs_swap_request request = ++self->asked;
    pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
    return request;
}

cs_swap_request cs_swap_read(cs_swap *swap, void *data, int place) {
    return ask(swap, (transfer){data, place, false});
}

cs_swap_request cs_swap_write(cs_swap *swap, void *data, int place) {
    return ask(swap, (transfer){data, place, true});
}

bool cs_swap_is_done(cs_swap *swap, cs_swap_request request) {
    pthread_mutex_lock(&swap->lock);
    bool done = swap->done >= request && swap->failure == CS_OK;
    pthread_mutex_unlock(&swap->lock);
    return done;
}

/* False at the deadline. It is counted in ticks, so that a suspension, as by Ctrl-Z, costs one. */
static bool await_change(cs_swap *swap) {
    cs_swap_request before = swap->done;
    for (double left = swap->timeout; swap->done == before && swap->failure == CS_OK;) {
        if (left <= 0)
            return false;
        struct timespec until = cs_timespec(cs_now() + CS_MIN(left, TICK_SECONDS));
        if (pthread_cond_clockwait(&swap->changed, &swap->lock, CLOCK_MONOTONIC, &until) ==
            ETIMEDOUT)
            left -= TICK_SECONDS;
    }
    return true;
}

/* Each transfer that completes renews the deadline. */
cs_status cs_swap_wait(cs_swap *swap, cs_swap_request request) {
    pthread_mutex_lock(&swap->lock);
    while (swap->done < request && swap->failure == CS_OK && !swap->is_stuck)
        swap->is_stuck = !await_change(swap);
    cs_status failure = swap->failure;
    pthread_mutex_unlock(&swap->lock);
    if (swap->is_stuck)
        return cs_fail(CS_TIMED_OUT, "%s: no progress for %g s; check the disk, or raise {timeout}",
                       swap->file.path, swap->timeout);
    return failure == CS_OK ? CS_OK : cs_fail(failure, "%s", swap->message);
}

cs_status cs_swap_open(cs_swap **swap, const char *folder, size_t chunk_size, int count, int depth,
                       double timeout) {
    CS_TRY(CS_NEW(*swap, 1));
    cs_swap *self = *swap;
    *self = (cs_swap){.chunk_size = chunk_size,
                      .timeout = timeout,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER,
                      .depth = (size_t)depth};
    CS_TRY(CS_NEW(self->checksums, count));
    CS_TRY(CS_NEW(self->ring, depth));
    CS_TRY(cs_file_create_scratch(&self->file, folder, (uint64_t)count * chunk_size));
    errno = pthread_create(&self->thread, NULL, serve, self);
    self->has_thread = errno == 0;
    return self->has_thread ? CS_OK : cs_fail_errno("cannot start a thread");
}

bool cs_swap_close(cs_swap *swap) {
    if (!swap)
        return true;
    pthread_mutex_lock(&swap->lock);
    swap->closing = true;
    pthread_cond_broadcast(&swap->changed);
    pthread_mutex_unlock(&swap->lock);
    if (swap->is_stuck) {
        pthread_detach(swap->thread);
        return false;
    }
    if (swap->has_thread)
        pthread_join(swap->thread, NULL);
    cs_file_close(&swap->file);
    free(swap->checksums);
    free(swap->ring);
    free(swap);
    return true;
}
