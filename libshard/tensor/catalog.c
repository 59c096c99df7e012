#include "tensor/catalog.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <fnmatch.h>
#include <string.h>

const char *const cs_stems[] = {"model", "diffusion_pytorch_model", "adapter_model", NULL};

const char *cs_stem_of(const char *file_name) {
    for (const char *const *stem = cs_stems; *stem; stem++)
        if (cs_starts_with(file_name, *stem))
            return *stem;
    return cs_stems[0];
}

bool cs_catalog_is_adapter(const cs_catalog *catalog) {
    return strcmp(catalog->stem, "adapter_model") == 0;
}

cs_status cs_pairs_add(cs_pairs *pairs, const char *key, const char *value) {
    CS_TRY(cs_names_add(&pairs->values, value));
    return cs_names_add(&pairs->keys, key);
}

const char *cs_pairs_get(const cs_pairs *pairs, const char *key) {
    for (size_t i = 0; i < pairs->keys.count; i++)
        if (strcmp(pairs->keys.items[i], key) == 0)
            return pairs->values.items[i];
    return NULL;
}

void cs_pairs_free(cs_pairs *pairs) {
    cs_names_free(&pairs->keys);
    cs_names_free(&pairs->values);
}

static const char *after(const char *string) {
    return string + strlen(string) + 1;
}

cs_status cs_run_record_add(cs_run_record *record, const char *key, const char *value) {
    size_t key_size = strlen(key) + 1, value_size = strlen(value) + 1;
    if (key_size + value_size > sizeof record->strings - record->length)
        return cs_fail(CS_UNSUPPORTED, "the run's record has no room for %s", key);
    memcpy(record->strings + record->length, key, key_size);
    memcpy(record->strings + record->length + key_size, value, value_size);
    record->length += key_size + value_size;
    return CS_OK;
}

const char *cs_run_record_next(const cs_run_record *record, const char *key) {
    const char *next = key ? after(after(key)) : record->strings;
    return next < record->strings + record->length ? next : NULL;
}

const char *cs_run_record_get(const cs_run_record *record, const char *key) {
    for (const char *found = NULL; (found = cs_run_record_next(record, found));)
        if (strcmp(found, key) == 0)
            return after(found);
    return NULL;
}

cs_dtype cs_catalog_main_dtype(const cs_catalog *catalog) {
    uint64_t counts[CS_DTYPE_COUNT] = {0};
    cs_dtype most = CS_NO_DTYPE;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        cs_dtype dtype = tensor->dtype[CS_WORKING];
        if (tensor->is_buffer || !cs_dtype_is_castable(dtype))
            continue;
        counts[dtype] += (uint64_t)cs_shape_count(&tensor->shape);
        if (counts[dtype] > counts[most])
            most = dtype;
    }
    return most;
}

void cs_catalog_init(cs_catalog *catalog) {
    *catalog = (cs_catalog){.mesh = {.pp = 1, .dp = 1, .ep = 1, .tp = 1}, .stem = cs_stems[0]};
}

void cs_catalog_free(cs_catalog *catalog) {
    for (size_t i = 0; i < catalog->count; i++)
        free(catalog->tensors[i].name);
    free(catalog->tensors);
    cs_pairs_free(&catalog->ties);
    cs_pairs_free(&catalog->metadata);
    cs_names_free(&catalog->side_files);
    free(catalog->side_checksums);
    cs_catalog_init(catalog);
}

cs_status cs_catalog_add(cs_catalog *catalog, const char *name, const cs_tensor *like) {
    CS_TRY(CS_GROW(catalog->tensors, catalog->count));
    cs_tensor *tensor = &catalog->tensors[catalog->count];
    *tensor = *like;
    CS_TRY(cs_copy_string(&tensor->name, name));
    catalog->count++;
    return CS_OK;
}

cs_status cs_refuse_long_name(const char *name) {
    cs_set_error(CS_PAST_LIMIT("bytes in a name", CS_MAX_NAME));
    return cs_blame(CS_UNSUPPORTED, "%.60s...", name);
}

cs_status cs_catalog_check_limits(const cs_catalog *catalog) {
    if (catalog->count > CS_MAX_TENSORS)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("tensors", CS_MAX_TENSORS));
    int64_t room = CS_MAX_ELEMENTS;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        if (strlen(tensor->name) > CS_MAX_NAME)
            return cs_refuse_long_name(tensor->name);
        if ((room -= cs_shape_count(&tensor->shape)) < 0)
            return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("elements", CS_MAX_ELEMENTS));
    }
    return CS_OK;
}

const char *cs_catalog_match(const cs_catalog *catalog, const char *glob) {
    for (size_t i = 0; i < catalog->count; i++)
        if (fnmatch(glob, catalog->tensors[i].name, 0) == 0)
            return catalog->tensors[i].name;
    return NULL;
}

void cs_catalog_remove(cs_catalog *catalog, size_t index) {
    cs_tensor *tensor = &catalog->tensors[index];
    free(tensor->name);
    memmove(tensor, tensor + 1, (--catalog->count - index) * sizeof *tensor);
}

static int compare_tensors(const void *a, const void *b) {
    return cs_compare_names(((const cs_tensor *)a)->name, ((const cs_tensor *)b)->name);
}

bool cs_catalog_sort(cs_catalog *catalog, size_t *twice) {
    size_t in_order = 1;
    while (in_order < catalog->count &&
           compare_tensors(&catalog->tensors[in_order - 1], &catalog->tensors[in_order]) < 0)
        in_order++;
    if (in_order >= catalog->count)
        return true;
    qsort(catalog->tensors, catalog->count, sizeof *catalog->tensors, compare_tensors);
    for (size_t i = 0; i + 1 < catalog->count; i++) {
        if (strcmp(catalog->tensors[i].name, catalog->tensors[i + 1].name) == 0) {
            if (twice)
                *twice = i;
            return false;
        }
    }
    return true;
}

bool cs_catalog_find(const cs_catalog *catalog, const char *name, size_t *index) {
    const char *tied = cs_pairs_get(&catalog->ties, name);
    const cs_tensor key = {.name = (char *)(tied ? tied : name)};
    if (catalog->count == 0)
        return false;
    const cs_tensor *found =
        bsearch(&key, catalog->tensors, catalog->count, sizeof key, compare_tensors);
    if (found)
        *index = (size_t)(found - catalog->tensors);
    return found != NULL;
}

const char *cs_layout_kind_name(cs_layout_kind kind) {
    static const char *const names[] = {NULL, "rules", "storage", "custom"};
    return names[kind];
}

uint64_t cs_tensor_bytes(const cs_tensor *tensor, cs_role role) {
    return cs_dtype_bytes(tensor->dtype[role], cs_shape_count(&tensor->shape));
}

bool cs_catalog_has_role(const cs_catalog *catalog, cs_role role) {
    for (size_t i = 0; i < catalog->count; i++)
        if (catalog->tensors[i].dtype[role] != CS_NO_DTYPE)
            return true;
    return false;
}

static cs_indices indices_along(const cs_split *split, cs_axis axis) {
    const cs_axis_placement *on = cs_split_placement(split, axis);
    if (!on || on->dim != CS_NO_DIM)
        return (cs_indices){0};
    return (cs_indices){on->first == on->last ? 1 : 2, {on->first, on->last}};
}

cs_tensor_info cs_catalog_tensor(const cs_catalog *catalog, size_t index) {
    const cs_tensor *tensor = &catalog->tensors[index];
    cs_tensor_info info = {.name = tensor->name,
                           .shape = tensor->shape,
                           .is_buffer = tensor->is_buffer,
                           .pp = indices_along(&tensor->split, CS_PP),
                           .ep = indices_along(&tensor->split, CS_EP)};
    memcpy(info.dtype, tensor->dtype, sizeof info.dtype);
    memcpy(info.fingerprint, tensor->fingerprint, sizeof info.fingerprint);
    for (int d = 0; d < tensor->shape.ndim; d++)
        info.split[d] = cs_split_token(&tensor->split, d);
    return info;
}

cs_tie_info cs_catalog_tie(const cs_catalog *catalog, size_t index) {
    return (cs_tie_info){catalog->ties.keys.items[index], catalog->ties.values.items[index]};
}

void cs_catalog_holding(cs_holding *holding, const cs_catalog *catalog, size_t index, int rank) {
    const cs_tensor *tensor = &catalog->tensors[index];
    cs_split_holding(holding, &tensor->split, &tensor->shape, catalog->mesh, rank);
}

/* Tensors that divide alike. Layers and experts repeat, so neighbours are of only a few kinds. */
typedef struct {
    const cs_tensor *example;
    uint64_t bits;
} tensor_kind;

static void weigh_kind(uint64_t *bytes, tensor_kind kind, cs_mesh mesh) {
    if (!kind.example)
        return;
    const cs_split *split = &kind.example->split;
    const cs_shape *shape = &kind.example->shape;
    for (int rank = 0; (rank = cs_split_next_holder(split, shape, mesh, rank)) < cs_mesh_size(mesh);
         rank++) {
        cs_holding holding;
        cs_split_holding(&holding, split, shape, mesh, rank);
        bytes[rank] += (uint64_t)cs_shape_count(&holding.local) * kind.bits / 8;
    }
}

/* Sums the bits of each kind first, so that only kinds, and not tensors, are split over their
 * ranks. The latest kinds are kept in a ring; one that is pushed out is weighed then. */
void cs_catalog_weigh_ranks(uint64_t *bytes, const cs_catalog *catalog, const int *bits) {
    tensor_kind recent[32] = {{0}};
    size_t added = 0;
    memset(bytes, 0, (size_t)cs_mesh_size(catalog->mesh) * sizeof *bytes);
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        tensor_kind *kind = recent;
        for (; kind < recent + CS_LENGTH(recent); kind++)
            if (kind->example && cs_shape_equal(&kind->example->shape, &tensor->shape) &&
                cs_split_equal(&kind->example->split, &tensor->split))
                break;
        if (kind == recent + CS_LENGTH(recent)) {
            kind = &recent[added++ % CS_LENGTH(recent)];
            weigh_kind(bytes, *kind, catalog->mesh);
            *kind = (tensor_kind){tensor, 0};
        }
        kind->bits += (uint64_t)bits[i];
    }
    for (size_t k = 0; k < CS_LENGTH(recent); k++)
        weigh_kind(bytes, recent[k], catalog->mesh);
}

cs_status cs_catalog_rank_bytes(uint64_t *bytes, const cs_catalog *catalog) {
    int *bits;
    CS_TRY(CS_NEW(bits, catalog->count));
    for (size_t i = 0; i < catalog->count; i++)
        CS_FOR_EACH_ROLE (role)
            bits[i] += cs_dtype_bits(catalog->tensors[i].dtype[role]);
    cs_catalog_weigh_ranks(bytes, catalog, bits);
    free(bits);
    return CS_OK;
}

cs_status cs_catalog_bytes_of(uint64_t *total, const cs_catalog *catalog, cs_ranks ranks) {
    uint64_t *bytes;
    CS_TRY(CS_NEW(bytes, cs_mesh_size(catalog->mesh)));
    cs_status status = cs_catalog_rank_bytes(bytes, catalog);
    *total = 0;
    for (int i = 0; i < ranks.count; i++)
        *total += bytes[ranks.first + i];
    free(bytes);
    return status;
}

void cs_adam_offer(cs_adam_settings *settings, cs_adam_setting setting, double value,
                   cs_adam_basis basis) {
    if (settings->basis[setting] != CS_UNRECORDED)
        return;
    settings->values[setting] = value;
    settings->basis[setting] = (uint8_t)basis;
}
