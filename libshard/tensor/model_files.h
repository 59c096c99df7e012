/* Moved; this goes once its last users include the new header. */
#include "folder/side_files.h"
