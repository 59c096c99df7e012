/* A parallel loop on threads that stay. Idle threads soon sleep, since ranks may share cores. */
#ifndef CS_BASE_POOL_H
#define CS_BASE_POOL_H

#include "base/status.h"

typedef struct cs_pool cs_pool;

/* Does items `start` up to `end`. `scratch` belongs to the thread, and is aligned to 64 bytes. */
typedef void cs_range_fn(const void *job, int64_t start, int64_t end, void *scratch);

/* `threads` counts the caller, so 1 starts none. The new ones block all signals. */
cs_status cs_pool_open(cs_pool **pool, int threads, size_t scratch_size);
/* Closing NULL does nothing. */
void cs_pool_close(cs_pool *pool);
int cs_pool_threads(const cs_pool *pool);

/* Cuts `count` items into ranges of `grain`, however many threads there are, and returns once
 * `work` has done them all. The ranges start in order. One loop runs at a time. */
void cs_pool_run(cs_pool *pool, int64_t count, int64_t grain, cs_range_fn *work, const void *job);

/* A loop, on threads of its own, whose items wait more than they compute. It begins no more of them
 * after the first failure, and returns that. */
typedef cs_status cs_item_fn(void *user, size_t index);
cs_status cs_for_each(size_t count, int threads, cs_item_fn *work, void *user);

#endif
