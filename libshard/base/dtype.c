#include "base/dtype.h"

#include <assert.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensor data is little-endian");

static const struct {
    const char *name;
    int bits;
    const char *torch_name;
} dtypes[CS_DTYPE_COUNT] = {
    [CS_NO_DTYPE] = {"none", 0, NULL},
    [CS_BOOL] = {"BOOL", 8, NULL},
    [CS_F4] = {"F4", 4, NULL},
    [CS_F6_E2M3] = {"F6_E2M3", 6, NULL},
    [CS_F6_E3M2] = {"F6_E3M2", 6, NULL},
    [CS_U8] = {"U8", 8, NULL},
    [CS_I8] = {"I8", 8, NULL},
    [CS_F8_E5M2] = {"F8_E5M2", 8, NULL},
    [CS_F8_E4M3] = {"F8_E4M3", 8, NULL},
    [CS_F8_E8M0] = {"F8_E8M0", 8, NULL},
    [CS_F8_E4M3FNUZ] = {"F8_E4M3FNUZ", 8, NULL},
    [CS_F8_E5M2FNUZ] = {"F8_E5M2FNUZ", 8, NULL},
    [CS_I16] = {"I16", 16, NULL},
    [CS_U16] = {"U16", 16, NULL},
    [CS_F16] = {"F16", 16, "float16"},
    [CS_BF16] = {"BF16", 16, "bfloat16"},
    [CS_I32] = {"I32", 32, NULL},
    [CS_U32] = {"U32", 32, NULL},
    [CS_F32] = {"F32", 32, "float32"},
    [CS_C64] = {"C64", 64, NULL},
    [CS_F64] = {"F64", 64, "float64"},
    [CS_I64] = {"I64", 64, NULL},
    [CS_U64] = {"U64", 64, NULL},
};

static const char *const role_names[CS_ROLE_COUNT] = {"working", "master", "exp_avg", "exp_avg_sq"};

const char *cs_dtype_name(cs_dtype dtype) {
    return dtypes[dtype].name;
}

cs_dtype cs_dtype_parse(const char *name) {
    for (cs_dtype dtype = CS_BOOL; dtype < CS_DTYPE_COUNT; dtype++)
        if (strcmp(name, dtypes[dtype].name) == 0)
            return dtype;
    return CS_NO_DTYPE;
}

int cs_dtype_bits(cs_dtype dtype) {
    return dtypes[dtype].bits;
}

uint64_t cs_dtype_bytes(cs_dtype dtype, int64_t elements) {
    return (uint64_t)elements * (uint64_t)dtypes[dtype].bits / 8;
}

bool cs_dtype_fills_bytes(cs_dtype dtype, int64_t elements) {
    return elements * dtypes[dtype].bits % 8 == 0;
}

bool cs_dtype_is_castable(cs_dtype dtype) {
    return dtypes[dtype].torch_name != NULL;
}

bool cs_dtype_is_quantized_float(cs_dtype dtype) {
    return dtypes[dtype].name[0] == 'F' && dtypes[dtype].bits <= 8;
}

const char *cs_dtype_torch_name(cs_dtype dtype) {
    return dtypes[dtype].torch_name;
}

cs_dtype cs_dtype_parse_torch(const char *name) {
    for (cs_dtype dtype = CS_BOOL; dtype < CS_DTYPE_COUNT; dtype++)
        if (dtypes[dtype].torch_name && strcmp(name, dtypes[dtype].torch_name) == 0)
            return dtype;
    return CS_NO_DTYPE;
}

const char *cs_role_name(cs_role role) {
    return role_names[role];
}

cs_role cs_role_parse(const char *name) {
    CS_FOR_EACH_ROLE (role)
        if (strcmp(name, role_names[role]) == 0)
            return role;
    return CS_ROLE_COUNT;
}

bool cs_role_allows(cs_role role, cs_dtype working, cs_dtype dtype) {
    if (role == CS_WORKING)
        return dtype != CS_NO_DTYPE;
    return cs_dtype_is_castable(working) &&
           (role == CS_MASTER ? dtype == CS_F32 : cs_dtype_is_castable(dtype));
}

/* A value is NaN or infinite exactly when all the bits of its exponent are set, and only then does
 * adding 1 to the exponent carry into the sign's place. That tests all the values in a word at
 * once. */
bool cs_all_finite(const void *values, cs_dtype dtype, int64_t count) {
    assert(dtype == CS_F32 || dtype == CS_BF16 || dtype == CS_F16);
    uint64_t exponents = dtype == CS_F32    ? 0x7f8000007f800000
                         : dtype == CS_BF16 ? 0x7f807f807f807f80
                                            : 0x7c007c007c007c00;
    uint64_t ones = exponents & ~(exponents << 1), sums = 0, word;
    const char *bytes = values;
    size_t size = cs_dtype_bytes(dtype, count), at = 0;
    for (; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        sums |= (word & exponents) + ones;
    }
    word = 0;
    memcpy(&word, bytes + at, size - at);
    sums |= (word & exponents) + ones;
    return (sums & exponents << 1 & ~exponents) == 0;
}
