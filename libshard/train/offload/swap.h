/* Chunks on disk, in a file without a name. One thread moves them in the order of asking, past the
 * page cache where the file system allows, and checks each against its checksum on the way back. */
#ifndef CS_OFFLOAD_SWAP_H
#define CS_OFFLOAD_SWAP_H

#include "base/status.h"

#define CS_SWAP_ALIGNMENT 4096 /* of chunk sizes, and of the memory that they move through */

typedef struct cs_swap cs_swap;
/* Stands for a transfer and all before it; 0 for none. */
typedef uint64_t cs_swap_request;

/* Reserves the space of `count` chunks. At most `depth` transfers may be outstanding. Close it
 * even after a failure. */
cs_status cs_swap_open(cs_swap **swap, const char *folder, size_t chunk_size, int count, int depth,
                       double timeout);
/* False if a transfer is stuck, whose memory must then never be freed. */
bool cs_swap_close(cs_swap *swap);

cs_swap_request cs_swap_read(cs_swap *swap, void *data, int place);
cs_swap_request cs_swap_write(cs_swap *swap, void *data, int place);
/* False for good once a transfer has failed. */
bool cs_swap_is_done(cs_swap *swap, cs_swap_request request);
cs_status cs_swap_wait(cs_swap *swap, cs_swap_request request);

#endif
