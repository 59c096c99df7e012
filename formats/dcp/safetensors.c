/* Each rank's safetensors files say where their pieces belong. Nothing records a tensor's whole
 * shape, so that is as far as its pieces reach. */
#include "dcp/dcp.h"

#include "safetensors/header.h"
#include "torch/torch.h"

#include <string.h>

#define PREFIX "shard-"

static bool is_shard_name(const char *name) {
    return cs_starts_with(name, PREFIX) && cs_ends_with(name, CS_SAFETENSORS) &&
           strstr(name, "-model-");
}

cs_status cs_dcp_safetensors_probe(bool *matches, const cs_probed *probed) {
    bool has_shards = false, has_others = false;
    for (size_t i = 0; i < probed->entries.count; i++) {
        const char *name = probed->entries.items[i];
        has_shards |= is_shard_name(name);
        has_others |= name[0] != '.' && cs_is_tensor_file_name(name) && !is_shard_name(name);
    }
    *matches = has_shards && !has_others;
    return CS_OK;
}

/* Keeps the leaves in name order. Files list names alike, so new ones are soon rare. */
static cs_status find_leaf(cs_leaf **leaf, cs_state_dict *state, const cs_entry *entry) {
    size_t low = 0;
    for (size_t high = state->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(state->leaves[middle].name, entry->name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == state->count || strcmp(state->leaves[low].name, entry->name) != 0) {
        CS_TRY(cs_state_add_leaf(leaf, state, entry->name, 0));
        cs_leaf added = **leaf;
        added.is_tensor = true;
        added.dtype = entry->dtype;
        added.shape.ndim = entry->shape.ndim;
        memmove(state->leaves + low + 1, state->leaves + low,
                (state->count - 1 - low) * sizeof added);
        state->leaves[low] = added;
    }
    *leaf = &state->leaves[low];
    return CS_OK;
}

static cs_status add_piece(cs_state_dict *state, cs_data_file *file, const cs_entry *entry,
                           const cJSON *place) {
    const cJSON *list = cs_json_get(place, "saved_offsets");
    cs_shape offsets = {0};
    if (!cJSON_IsArray(list))
        return cs_fail(CS_DAMAGED, "it has no saved_offsets");
    for (const cJSON *item = list->child; item; item = item->next)
        if (offsets.ndim == CS_MAX_DIMS || !cs_json_count(item, &offsets.dims[offsets.ndim++]))
            return cs_fail(CS_DAMAGED, "its saved_offsets are malformed");
    cs_leaf *leaf;
    CS_TRY(find_leaf(&leaf, state, entry));
    cs_torch_view view = {file, entry->offset, entry->dtype, .shape = entry->shape};
    cs_shape_strides(view.strides, &entry->shape);
    CS_TRY(cs_state_add_part(state, leaf, &view, &offsets));
    cs_shape reach = leaf->shape;
    double count = 1;
    for (int d = 0; d < reach.ndim; d++) {
        reach.dims[d] = CS_MAX(reach.dims[d], offsets.dims[d] + entry->shape.dims[d]);
        count *= (double)CS_MAX(reach.dims[d], 1);
    }
    if (count > (double)CS_MAX_ELEMENTS)
        return cs_fail(CS_DAMAGED, "its saved_offsets are too large: " CS_PAST_LIMIT(
                                       "elements", CS_MAX_ELEMENTS));
    leaf->shape = reach;
    return CS_OK;
}

static cs_status add_pieces(cs_state_dict *state, cs_data_file *file, cs_header *header) {
    CS_SCOPED_JSON places = NULL;
    CS_TRY(cs_header_parse_offsets(&places, header));
    file->header_size = header->size;
    if ((size_t)cJSON_GetArraySize(places) != header->count)
        return cs_fail(CS_DAMAGED, CS_OFFSETS_KEY " does not list the file's tensors");
    qsort(header->entries, header->count, sizeof *header->entries, cs_by_name);
    for (const cJSON *place = places->child; place; place = place->next) {
        const cs_entry *entry =
            bsearch(&place->string, header->entries, header->count, sizeof *entry, cs_by_name);
        if (!entry)
            return cs_fail(CS_DAMAGED, "%s has offsets but no values", place->string);
        CS_TRY(cs_blame(add_piece(state, file, entry, place), "%s", place->string));
    }
    return CS_OK;
}

static cs_status read_file(cs_state_dict *state, const char *folder, const char *name) {
    cs_data_file *file;
    CS_TRY(cs_store_add_file(&file, &state->store, folder, name));
    CS_SCOPED(cs_header) header = {0};
    CS_TRY(cs_header_read(&header, &file->file));
    return cs_blame(add_pieces(state, file, &header), "%s", file->file.path);
}

/* Each of Adam's steps is saved by one rank, and mostly by the last, whose pieces are smallest. */
static cs_status check_steps(const cs_state_dict *state, const char *folder) {
    static const char moment[] = ".exp_avg";
    const char *lacking = NULL;
    bool has_steps = false;
    for (size_t i = 0; i < state->count; i++) {
        const char *name = state->leaves[i].name;
        if (!cs_ends_with(name, moment))
            continue;
        cs_path step;
        CS_TRY(cs_path_printf(&step, "%.*s.step", (int)(strlen(name) - strlen(moment)), name));
        if (bsearch(&(char *){step.text}, state->leaves, state->count, sizeof(cs_leaf), cs_by_name))
            has_steps = true;
        else
            lacking = name;
    }
    if (has_steps && lacking)
        return cs_fail(CS_DAMAGED,
                       "%s: %s has no step, unlike other moments, so the last rank's files are "
                       "missing; copy them here",
                       folder, lacking);
    return CS_OK;
}

static bool splits_all_rows(const cs_state_dict *state) {
    for (const cs_leaf *leaf = state->leaves; leaf < state->leaves + state->count; leaf++)
        if (leaf->shape.ndim == 2 && leaf->shape.dims[0] > 1 && leaf->part_count > 0 &&
            leaf->parts[0].box.size[0] == leaf->shape.dims[0])
            return false;
    return true;
}

cs_status cs_dcp_safetensors_open(cs_contents *contents, const cs_probed *probed,
                                  const cs_reading *reading) {
    const char *folder = probed->path;
    CS_TRY(cs_contents_locate(contents, folder, folder));
    CS_TRY(cs_state_create(contents));
    cs_state_dict *state = (cs_state_dict *)contents->store;
    long last = 0;
    for (size_t i = 0; i < probed->entries.count; i++) {
        const char *name = probed->entries.items[i];
        if (!is_shard_name(name))
            continue;
        long number = strtol(name + strlen(PREFIX), NULL, 10);
        if (number > last && number - last > 1)
            CS_TRY(cs_tolerate(reading->problems,
                               cs_fail(CS_DAMAGED,
                                       "%s: rank %ld's files, " PREFIX "%05ld-*, are missing",
                                       folder, last, last + 1)));
        last = CS_MAX(last, number);
        CS_TRY(cs_tolerate(reading->problems, read_file(state, folder, name)));
    }
    if (!reading->problems || reading->problems->count == 0)
        CS_TRY(cs_tolerate(reading->problems, check_steps(state, folder)));
    /* What a reported file would have held is no news. */
    for (size_t i = 0; i < state->count; i++)
        state->leaves[i].is_incomplete = reading->problems && reading->problems->count > 0;
    contents->ranks_found = (int)CS_MIN(last, CS_MAX_RANKS);
    contents->splits_all_rows = splits_all_rows(state);
    contents->has_inferred_shapes = true;
    return cs_state_catalog(contents, reading);
}
