#include "ranks/shard/parcel.h"

#include "base/crc32c.h"

/* Where the holding's part of the slab lies in it, if that is in one stretch; else NULL. */
static const char *find_in_place(const cs_holding *holding, const cs_slab *slab, size_t size) {
    for (int b = 0; b < holding->count; b++) {
        cs_slice slice;
        if (cs_slab_slice(&slice, slab, &holding->boxes[b].global))
            return slice.size == size ? slice.in_place : NULL;
    }
    return slab->data;
}

static void pack(void *to, const cs_holding *holding, const cs_slab *slab, cs_range local) {
    for (int b = 0; b < holding->count; b++) {
        cs_slice slice;
        if (cs_slab_slice(&slice, slab, &holding->boxes[b].global))
            cs_runs_copy(
                to, cs_runs_of(&holding->boxes[b].local, &holding->local, slice.part, local.begin),
                slab->data, slice.runs, slab->dtype);
    }
}

bool cs_parcel_needs_packing(const cs_slab *slab, const cs_tensor *tensor, cs_mesh mesh) {
    for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
        if (cs_split_twin(&tensor->split, mesh, rank) != rank)
            continue;
        cs_holding holding;
        cs_split_holding(&holding, &tensor->split, &tensor->shape, mesh, rank);
        cs_range local = cs_holding_overlap(&holding, &tensor->shape, slab->range);
        if (!find_in_place(&holding, slab, cs_dtype_bytes(slab->dtype, cs_range_length(local))))
            return true;
    }
    return false;
}

void cs_parcel_make(cs_parcel *parcel, const cs_slab *slab, const cs_tensor *tensor, cs_mesh mesh,
                    char *packed) {
    parcel->data = packed ? packed : slab->data;
    parcel->size = packed ? 0 : cs_slab_size(slab);
    for (int rank = 0; rank < cs_mesh_size(mesh); rank++) {
        int twin = cs_split_twin(&tensor->split, mesh, rank);
        if (twin != rank) {
            parcel->portions[rank] = parcel->portions[twin];
            continue;
        }
        cs_holding holding;
        cs_split_holding(&holding, &tensor->split, &tensor->shape, mesh, rank);
        cs_range local = cs_holding_overlap(&holding, &tensor->shape, slab->range);
        size_t size = cs_dtype_bytes(slab->dtype, cs_range_length(local));
        const char *start = packed ? packed + parcel->size : find_in_place(&holding, slab, size);
        if (packed) {
            pack(packed + parcel->size, &holding, slab, local);
            parcel->size += size;
        }
        uint64_t after = cs_dtype_bytes(slab->dtype, cs_shape_count(&holding.local) - local.end);
        parcel->portions[rank] =
            (cs_portion){(size_t)(start - parcel->data), size, cs_crc_part(start, size, after)};
    }
}
