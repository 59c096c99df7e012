/* Moved; this goes once its last users include the new header. */
#include "source/output.h"
