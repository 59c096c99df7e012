#include "layout/split.h"
