/* The ranks' optimizers, which know their parameters by position.
 *
 * Under FSDP2 a moment is a DTensor like its parameter. Under FSDP1 it is a flat piece, and the
 * ranks' pieces join end to end. They make one parameter with use_orig_params, and otherwise a
 * whole unit: the parameters of one wrapped module, padded so that the pieces are equal. */
#include "fsdp/fsdp.h"

#include "base/input_limits.h"

#include <string.h>

typedef struct {
    cs_fsdp_reader *reader;
    const cs_torch_archive *archive;
    int rank;
} rank_file;

static cs_status append(cs_state_dict *state, cs_leaf *leaf, const cs_torch_view *piece) {
    cs_shape offset = {.ndim = 1, .dims = {leaf->shape.dims[0]}};
    if (piece->shape.dims[0] > CS_MAX_ELEMENTS - offset.dims[0])
        return cs_py_refuse_shape();
    if (!leaf->is_flat)
        leaf->dtype = piece->dtype;
    leaf->is_flat = true;
    leaf->shape = (cs_shape){.ndim = 1, .dims = {offset.dims[0] + piece->shape.dims[0]}};
    return cs_state_add_part(state, leaf, piece, &offset);
}

static cs_status add_moment(void *user, cs_leaf *leaf, const cs_py *tensor) {
    const rank_file *self = user;
    cs_fsdp_reader *reader = self->reader;
    cs_torch_view piece = {0};
    if (!cs_fsdp_is_distributed(tensor))
        CS_TRY(cs_torch_view_of(&piece, self->archive, tensor));
    bool is_piece = piece.shape.ndim == 1;
    if (leaf->dtype != CS_NO_DTYPE && is_piece != leaf->is_flat)
        return cs_fsdp_refuse_mixture(reader, "its shape", 0);
    if (!is_piece)
        return cs_fsdp_add_shard(reader, leaf, self->archive, tensor, self->rank);
    return self->rank < reader->shard_count ? append(reader->state, leaf, &piece) : CS_OK;
}

static cs_status read_state(cs_positions *positions, rank_file *file) {
    const cs_py *root = file->archive->root;
    /* Each file is held to its own groups too, which may have its step. */
    CS_SCOPED(cs_positions) own = {0};
    CS_TRY(cs_positions_read_groups(file->rank == 0 ? positions : &own,
                                    cs_py_get(root, "param_groups")));
    int64_t first_step = positions->step;
    if (file->rank > 0 && own.count != positions->count)
        return cs_fsdp_refuse_mixture(file->reader, "the number of its parameters", 0);
    if (file->rank > 0)
        positions->step = own.step;
    CS_TRY(cs_positions_read_state(positions, file->archive, cs_py_get(root, "state"), add_moment,
                                   file));
    /* A rank may hold no piece of anything that is trained, and then it has no step. */
    if (file->rank > 0 && first_step > 0 && positions->step > 0 && positions->step != first_step)
        return cs_fsdp_refuse_mixture(file->reader, "its step", 0);
    positions->step = CS_MAX(positions->step, first_step);
    return CS_OK;
}

static cs_status read_rank(cs_positions *positions, cs_fsdp_reader *reader, int rank) {
    CS_SCOPED(cs_torch_archive) archive = {0};
    CS_TRY(cs_fsdp_open_file(&archive, reader, "optim", rank));
    return cs_blame(read_state(positions, &(rank_file){reader, &archive, rank}), "%s",
                    archive.file->file.path);
}

/* ---- FSDP1's units ---- */

/* The length of the start of a name that ends in its layer's number; 0 outside the layers. */
static size_t layer_length(const char *name) {
    for (const char *dot = name; (dot = strchr(dot, '.')); dot++) {
        size_t digits = strspn(dot + 1, "0123456789");
        if (digits > 0 && dot[1 + digits] == '.')
            return (size_t)(dot - name) + digits + 2;
    }
    return 0;
}

/* The default policy makes a unit of each layer, after the root's, which has the rest. The catalog
 * gets each parameter's unit as its `file`. Returns the number of units. */
static size_t number_units(cs_catalog *registered) {
    int units = 1;
    const char *previous = "";
    for (size_t i = 0; i < registered->count; i++) {
        cs_tensor *tensor = &registered->tensors[i];
        size_t length = layer_length(tensor->name);
        units += length > 0 && strncmp(tensor->name, previous, length) != 0;
        tensor->file = length > 0 ? units - 1 : 0;
        previous = tensor->name;
    }
    return (size_t)units;
}

/* Whether a flat leaf is that many values, cut into an equal piece for each rank. */
static bool is_padded(const cs_leaf *leaf, int64_t count, int ranks) {
    return leaf->is_flat && leaf->shape.dims[0] == CS_CEIL_DIV(count, ranks) * ranks;
}

/* Adds the values of `unit` from `begin` on to a leaf, until it has `count`. */
static cs_status cut(cs_state_dict *state, cs_leaf *leaf, const cs_leaf *unit, int64_t begin,
                     int64_t count) {
    for (size_t i = 0; i < unit->part_count; i++) {
        const cs_leaf_part *part = &unit->parts[i];
        int64_t start = part->box.offset[0], skipped = CS_MAX(begin - start, 0);
        cs_torch_view piece = part->view;
        piece.file = &state->store.files[part->file];
        piece.shape.dims[0] = CS_MIN(part->box.size[0], begin + count - start) - skipped;
        if (piece.shape.dims[0] <= 0)
            continue;
        piece.offset += cs_dtype_bytes(piece.dtype, skipped * piece.strides[0]);
        CS_TRY(append(state, leaf, &piece));
    }
    return CS_OK;
}

static cs_status add_parameter(cs_positions *parameters, const cs_tensor *tensor,
                               const cs_trained *unit, int64_t begin) {
    cs_state_dict *state = parameters->state;
    size_t index = parameters->count;
    CS_TRY(CS_GROW(parameters->items, index));
    parameters->items[parameters->count++] = (cs_trained){0};
    CS_TRY(cs_copy_string(&parameters->items[index].name, tensor->name));
    CS_TRY(cs_positions_add_state(parameters, index));
    for (size_t moment = 0; moment < 2; moment++)
        CS_TRY(cut(state, &state->leaves[parameters->items[index].leaf + moment],
                   &state->leaves[unit->leaf + moment], begin, cs_shape_count(&tensor->shape)));
    return CS_OK;
}

/* Adds the parameters of one unit, if they make up its size. */
static cs_status split_unit(bool *fits, cs_positions *parameters, const cs_trained *unit,
                            int number, const cs_fsdp_reader *reader) {
    const cs_catalog *registered = &reader->registered;
    int64_t begin = 0;
    *fits =
        reader->state->leaves[unit->leaf].is_flat && reader->state->leaves[unit->leaf + 1].is_flat;
    for (size_t i = 0; *fits && i < registered->count; i++) {
        const cs_tensor *tensor = &registered->tensors[i];
        const cs_leaf *flat = &reader->state->leaves[unit->leaf];
        /* A head that is tied to the embedding is in the state dict, but not in the unit. */
        bool is_tied = strcmp(tensor->name, "lm_head.weight") == 0 &&
                       is_padded(flat, begin, reader->shard_count);
        if (tensor->file != number || is_tied || begin > CS_MAX_ELEMENTS)
            continue;
        CS_TRY(add_parameter(parameters, tensor, unit, begin));
        begin += cs_shape_count(&tensor->shape);
    }
    *fits &= is_padded(&reader->state->leaves[unit->leaf], begin, reader->shard_count);
    return CS_OK;
}

/* If the positions are the default policy's units, makes them the parameters in those. */
static cs_status try_units(cs_positions *positions, cs_fsdp_reader *reader) {
    CS_SCOPED(cs_positions)
    parameters = {positions->state, .step = positions->step, .is_identified = true};
    bool fits = positions->group_count == 1 && reader->shard_count > 0 &&
                number_units(&reader->registered) == positions->count;
    for (size_t i = 0; fits && i < positions->count; i++)
        if (positions->items[i].has_state)
            CS_TRY(split_unit(&fits, &parameters, &positions->items[i], (int)i, reader));
    if (fits) {
        cs_positions units = *positions;
        *positions = parameters;
        parameters = units;
    }
    return CS_OK;
}

cs_status cs_fsdp_read_optimizer(cs_positions *positions, cs_fsdp_reader *reader) {
    for (int rank = 0; rank < reader->world_size; rank++)
        CS_TRY(read_rank(positions, reader, rank));
    CS_TRY(cs_positions_try(positions, &reader->registered));
    if (!positions->is_identified)
        CS_TRY(try_units(positions, reader));
    return cs_blame(cs_positions_verdict(positions), "%s/%s", reader->folder,
                    cs_fsdp_file_name(reader, "optim", 0).text);
}
