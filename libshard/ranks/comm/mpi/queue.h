/* The progress queue, which runs operations in the order of their pushing. MPI moves data only
 * while one of its calls is running, so a worker thread takes each operation from the head of the
 * list and polls it to its end, while the caller computes. A caller that comes to wait runs the
 * head itself if the worker has not taken it, which spares small operations two thread switches.
 * `is_running` keeps the two threads from being inside MPI together. */
#ifndef CS_MPI_QUEUE_H
#define CS_MPI_QUEUE_H

#include "ranks/comm/mpi/operation.h"

typedef struct {
    cs_channel *channel;
    pthread_t worker;
    bool has_worker;
    cs_comm_event started; /* how many operations were pushed */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t has_work, has_finished;
    cs_operation *first, *last;
    cs_comm_event finished;
    bool is_running;   /* a thread is using the channel */
    cs_status failure; /* nothing runs after one; the channel has its message */
} cs_queue;

void cs_queue_init(cs_queue *queue, cs_channel *channel);
/* Without a worker, an operation runs when it is waited for. */
cs_status cs_queue_start_worker(cs_queue *queue);
/* Takes over `operation`, which moves about `bytes`, and frees it. Never waits for another. */
cs_status cs_queue_push(cs_queue *queue, cs_operation *operation, size_t bytes);
/* Returns once the first `count` operations are complete, or any has failed. */
cs_status cs_queue_wait(cs_queue *queue, cs_comm_event count);
/* Gives up the operations that are not complete, and hands the channel back to the caller. */
void cs_queue_close(cs_queue *queue);

#endif
