/* Checking and timing the ways by which data reaches a device: copies, and collectives. */
#ifndef CS_CHECK_LINKS_H
#define CS_CHECK_LINKS_H

#include "ranks/comm/group.h"

/* Sends random bytes to the device, through its memory and back. */
cs_status cs_check_copies(cs_copy_rates *rates, cs_device *device);

#endif
