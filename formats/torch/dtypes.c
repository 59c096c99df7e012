#include "torch/dtypes.h"

#include "torch/torch.h"

#include <string.h>

static const struct {
    const char *name, *storage;
} dtypes[CS_DTYPE_COUNT] = {
    [CS_BOOL] = {"torch.bool", "torch.BoolStorage"},
    [CS_F4] = {"torch.float4_e2m1fn_x2", NULL},
    [CS_U8] = {"torch.uint8", "torch.ByteStorage"},
    [CS_I8] = {"torch.int8", "torch.CharStorage"},
    [CS_F8_E5M2] = {"torch.float8_e5m2", NULL},
    [CS_F8_E4M3] = {"torch.float8_e4m3fn", NULL},
    [CS_F8_E8M0] = {"torch.float8_e8m0fnu", NULL},
    [CS_F8_E4M3FNUZ] = {"torch.float8_e4m3fnuz", NULL},
    [CS_F8_E5M2FNUZ] = {"torch.float8_e5m2fnuz", NULL},
    [CS_I16] = {"torch.int16", "torch.ShortStorage"},
    [CS_U16] = {"torch.uint16", NULL},
    [CS_F16] = {"torch.float16", "torch.HalfStorage"},
    [CS_BF16] = {"torch.bfloat16", "torch.BFloat16Storage"},
    [CS_I32] = {"torch.int32", "torch.IntStorage"},
    [CS_U32] = {"torch.uint32", NULL},
    [CS_F32] = {"torch.float32", "torch.FloatStorage"},
    [CS_C64] = {"torch.complex64", "torch.ComplexFloatStorage"},
    [CS_F64] = {"torch.float64", "torch.DoubleStorage"},
    [CS_I64] = {"torch.int64", "torch.LongStorage"},
    [CS_U64] = {"torch.uint64", NULL},
};

const char *cs_torch_dtype_name(cs_dtype dtype) {
    return dtypes[dtype].name;
}

const char *cs_torch_storage_name(cs_dtype dtype) {
    return dtypes[dtype].storage;
}

cs_dtype cs_torch_dtype(const cs_py *global) {
    if (!global || global->kind != CS_PY_GLOBAL || !cs_starts_with(global->text, "torch."))
        return CS_NO_DTYPE;
    const char *name = strrchr(global->text, '.') + 1;
    for (cs_dtype dtype = CS_BOOL; dtype < CS_DTYPE_COUNT; dtype++)
        if ((dtypes[dtype].name && strcmp(name, cs_leaf_name(dtypes[dtype].name)) == 0) ||
            (dtypes[dtype].storage && strcmp(name, cs_leaf_name(dtypes[dtype].storage)) == 0))
            return dtype;
    return strcmp(name, "UntypedStorage") == 0 ? CS_U8 : CS_NO_DTYPE;
}
