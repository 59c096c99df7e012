#include "ranks/comm/mpi/queue.h"

#include <assert.h>
#include <signal.h>
#include <string.h>

/* Fewer bytes take less time to move than the worker takes to wake. */
#define WORTH_WAKING 4096

void cs_queue_init(cs_queue *queue, cs_channel *channel) {
    *queue = (cs_queue){.channel = channel};
    pthread_mutex_init(&queue->lock, NULL);
    pthread_cond_init(&queue->has_work, NULL);
    pthread_cond_init(&queue->has_finished, NULL);
}

static bool can_run(const cs_queue *queue) {
    return queue->first && !queue->is_running && queue->failure == CS_OK;
}

/* Called with the lock, which it releases meanwhile. */
static void run_first(cs_queue *queue) {
    assert(can_run(queue));
    cs_operation *operation = queue->first;
    queue->first = operation->next;
    queue->is_running = true;
    pthread_mutex_unlock(&queue->lock);
    cs_status status = operation->run(queue->channel, operation);
    free(operation);
    pthread_mutex_lock(&queue->lock);
    queue->is_running = false;
    queue->failure = status;
    queue->finished++;
    pthread_cond_signal(&queue->has_finished);
}

static void *work(void *argument) {
    cs_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (atomic_load(&queue->channel->caller) != CS_CALLER_LEFT) {
        if (can_run(queue))
            run_first(queue);
        else
            pthread_cond_wait(&queue->has_work, &queue->lock);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

/* The worker inherits a mask that leaves every signal to the program's own threads. */
cs_status cs_queue_start_worker(cs_queue *queue) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&queue->worker, NULL, work, queue);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return cs_channel_fail(queue->channel, CS_SYSTEM, "cannot start a thread: %s",
                               strerror(error));
    queue->has_worker = true;
    return CS_OK;
}

cs_status cs_queue_push(cs_queue *queue, cs_operation *operation, size_t bytes) {
    atomic_store(&queue->channel->caller, CS_CALLER_COMPUTES);
    queue->started++;
    operation->next = NULL;
    pthread_mutex_lock(&queue->lock);
    *(queue->first ? &queue->last->next : &queue->first) = operation;
    queue->last = operation;
    cs_status status = queue->failure;
    pthread_mutex_unlock(&queue->lock);
    if (bytes >= WORTH_WAKING)
        pthread_cond_signal(&queue->has_work);
    return status;
}

cs_status cs_queue_wait(cs_queue *queue, cs_comm_event count) {
    assert(count <= queue->started);
    pthread_mutex_lock(&queue->lock);
    while (queue->finished < count && queue->failure == CS_OK) {
        atomic_store(&queue->channel->caller, CS_CALLER_WAITS);
        if (can_run(queue))
            run_first(queue);
        else
            pthread_cond_wait(&queue->has_finished, &queue->lock);
    }
    atomic_store(&queue->channel->caller, CS_CALLER_COMPUTES);
    if (can_run(queue))
        pthread_cond_signal(&queue->has_work);
    cs_status status = queue->failure;
    pthread_mutex_unlock(&queue->lock);
    return status;
}

void cs_queue_close(cs_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    atomic_store(&queue->channel->caller, CS_CALLER_LEFT);
    pthread_cond_signal(&queue->has_work);
    pthread_mutex_unlock(&queue->lock);
    if (queue->has_worker)
        pthread_join(queue->worker, NULL);
    atomic_store(&queue->channel->caller, CS_CALLER_WAITS);
    while (queue->first) {
        cs_operation *dropped = queue->first;
        queue->first = dropped->next;
        free(dropped);
    }
    pthread_cond_destroy(&queue->has_finished);
    pthread_cond_destroy(&queue->has_work);
    pthread_mutex_destroy(&queue->lock);
}
