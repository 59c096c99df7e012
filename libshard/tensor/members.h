/* Stretches of a file that each have a CRC-32, as the members of a zip archive do.
 *
 * That CRC is linear too, so reads add their shares as they pass, in any order. The end of a pass
 * reads only what they left out of the members that they touched. */
#ifndef CS_TENSOR_MEMBERS_H
#define CS_TENSOR_MEMBERS_H

#include "base/memo.h"
#include "storage/file.h"

/* Starts zeroed. */
typedef struct {
    struct cs_member *items; /* in the file's order */
    size_t count;
} cs_members;

/* The bytes of a file that one checksum covers. */
typedef struct {
    uint64_t begin, end;
    uint32_t checksum;
} cs_summed_extent;

/* As cs_crc_part and cs_crc_finish, for zip's polynomial. */
uint32_t cs_crc32_part(const void *data, size_t size, uint64_t bytes_after);
uint32_t cs_crc32_finish(uint32_t remainder, uint64_t size);

/* Offsets count from the start of the file. Members may not overlap, but one may be added again. */
cs_status cs_members_add(cs_members *members, uint64_t offset, uint64_t size, uint32_t crc);
void cs_members_free(cs_members *members);
/* The first member that ends after `offset`. False if there is none. */
bool cs_members_find(cs_summed_extent *extent, const cs_members *members, uint64_t offset);

/* Any thread may call it, with any bytes, any number of times. */
void cs_members_tally(cs_members *members, uint64_t offset, const void *data, size_t size);
/* For a file that is being written: each byte passes once, and each call is within one member. */
void cs_members_tally_written(cs_members *members, uint64_t offset, const void *data, size_t size);
/* The CRC-32 of the member at `offset`, once all of it has been written. */
uint32_t cs_members_written(const cs_members *members, uint64_t offset);
void cs_members_remember(cs_members *members, cs_memo *memo);
/* Makes the next check take in every member. */
void cs_members_touch_all(cs_members *members);
/* Completes and checks each member that was read at all. One that has passed stays so. */
cs_status cs_members_check(cs_members *members, cs_file *file);
/* Reads and checks one stretch. */
cs_status cs_member_check_now(cs_file *file, uint64_t offset, uint64_t size, uint32_t crc);

#endif
