/* Moved; this goes once its last users include the new header. */
#include "folder/names.h"
