/* Bin packing by best-fit decreasing. */
#ifndef CS_DATA_BEST_FIT_H
#define CS_DATA_BEST_FIT_H

#include "base/status.h"

/* Puts each of `count` items, of sizes from 1 to `capacity`, in a bin. `next[i]` becomes the item
 * that follows item i in its bin, or -1, so that a bin lists its items in their given order. */
cs_status cs_best_fit(int32_t *next, const int32_t *sizes, int32_t count, int32_t capacity);

#endif
