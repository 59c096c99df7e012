#include "cpu/planes.h"

#include "cpu/cast.h"

#include <string.h>

/* With a constant grouping, the compiler turns these loops into vector shuffles. */
#define SPECIALISED __attribute__((always_inline)) static inline

SPECIALISED void split(uint8_t *restrict planes, const uint8_t *restrict values, size_t count,
                       size_t width, bool rotates) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *value = values + i * width;
        for (size_t p = 0; p < width - 2; p++)
            planes[p * count + i] = value[p];
        uint8_t low = value[width - 2], high = value[width - 1];
        planes[(width - 2) * count + i] = (uint8_t)(rotates ? low << 1 | high >> 7 : low);
        planes[(width - 1) * count + i] = (uint8_t)(rotates ? high << 1 | low >> 7 : high);
    }
}

SPECIALISED void join(uint8_t *restrict values, const uint8_t *restrict planes, size_t count,
                      size_t width, bool rotates) {
    for (size_t i = 0; i < count; i++) {
        uint8_t *value = values + i * width;
        for (size_t p = 0; p < width - 2; p++)
            value[p] = planes[p * count + i];
        uint8_t low = planes[(width - 2) * count + i], high = planes[(width - 1) * count + i];
        value[width - 2] = (uint8_t)(rotates ? low >> 1 | high << 7 : low);
        value[width - 1] = (uint8_t)(rotates ? high >> 1 | low << 7 : high);
    }
}

SPECIALISED void move(bool splits, void *to, const void *from, size_t count, size_t width,
                      bool rotates) {
    if (splits)
        split(to, from, count, width, rotates);
    else
        join(to, from, count, width, rotates);
}

SPECIALISED void regroup_inline(bool splits, void *to, const void *from, size_t count,
                                cs_grouping grouping) {
    if (grouping.width == 1)
        memcpy(to, from, count);
    else if (grouping.width == 2 && grouping.rotates)
        move(splits, to, from, count, 2, true);
    else if (grouping.width == 2)
        move(splits, to, from, count, 2, false);
    else if (grouping.width == 4 && grouping.rotates)
        move(splits, to, from, count, 4, true);
    else if (grouping.width == 4)
        move(splits, to, from, count, 4, false);
    else
        move(splits, to, from, count, 8, false);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void regroup_avx2(bool splits, void *to, const void *from,
                                                         size_t count, cs_grouping grouping) {
    regroup_inline(splits, to, from, count, grouping);
}
#endif

static void regroup(bool splits, void *to, const void *from, size_t count, cs_grouping grouping) {
#ifdef __x86_64__
    if (cs_avx2_available()) {
        regroup_avx2(splits, to, from, count, grouping);
        return;
    }
#endif
    regroup_inline(splits, to, from, count, grouping);
}

void cs_planes_split(void *planes, const void *values, size_t count, cs_grouping grouping) {
    regroup(true, planes, values, count, grouping);
}

void cs_planes_join(void *values, const void *planes, size_t count, cs_grouping grouping) {
    regroup(false, values, planes, count, grouping);
}
