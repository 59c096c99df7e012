/* Checking and timing the ways by which data reaches a device: copies, and collectives.
 * A result that arrives wrong is CS_DAMAGED. Rates are in bytes a second. */
#ifndef CS_CHECK_LINKS_H
#define CS_CHECK_LINKS_H

#include "ranks/comm/group.h"

typedef struct {
    double upload, download; /* from and to pinned host memory */
    double memory;           /* of a copy within the device, counting its reads and its writes */
} cs_copy_rates;

/* Sends random bytes to the device, through its memory and back. */
cs_status cs_check_copies(cs_copy_rates *rates, cs_device *device);

typedef struct {
    double send;       /* of a rank that sends to the next, over the few channels of `exchange` */
    double all_reduce; /* the bus bandwidth: what a rank sends in a ring, over the time taken */
} cs_collective_rates;

/* Collective, in a group of several ranks. Tries every collective on numbers whose results are
 * known, and fails on all ranks if any gets one wrong. */
cs_status cs_check_collectives(cs_collective_rates *rates, cs_group *group);

#endif
