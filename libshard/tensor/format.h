/* Moved; this goes once its last users include the new header. */
#include "formats.h"
