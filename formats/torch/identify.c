/* Telling which parameter each position of an optimizer stands for. */
#include "torch/positions.h"

#include "folder/names.h"

#include <string.h>

/* Of two groups, the second is without weight decay. Which names it has depends on the release of
 * transformers, and on the class of the model's norms. */
static const char *const undecayed[] = {
    "*bias*",
    "*@(bias|layernorm|rmsnorm)*",
    "*@(bias|norm|.ln_)*",
};

typedef struct {
    cs_positions *positions;
    const cs_catalog *registered;
    const char *undecayed;     /* NULL for one group */
    size_t *earliest, *latest; /* by position: the parameters that it could be */
} attempt;

static bool has_shape(const cs_leaf *leaf, const cs_shape *shape) {
    return cs_shape_equal(&leaf->shape, shape) ||
           (leaf->is_flat && cs_shape_count(&leaf->shape) == cs_shape_count(shape));
}

static bool could_be(const attempt *self, const cs_trained *position, const cs_tensor *parameter) {
    if (parameter->is_buffer)
        return false;
    if (position->has_state &&
        !has_shape(&self->positions->state->leaves[position->leaf], &parameter->shape))
        return false;
    return !self->undecayed ||
           cs_name_matches(self->undecayed, parameter->name) == (position->group == 1);
}

/* Gives each position the first parameter that it could be, from the start or from the end. Every
 * other way to lay a group along the parameters lies between those two. */
static bool lay(size_t *chosen, const attempt *self, bool is_backwards) {
    const cs_positions *positions = self->positions;
    size_t count = self->registered->count, passed[2] = {0};
    for (size_t i = 0; i < positions->count; i++) {
        size_t own = is_backwards ? positions->count - 1 - i : i;
        const cs_trained *position = &positions->items[own];
        size_t *next = &passed[position->group];
        do {
            if (*next == count)
                return false;
            chosen[own] = is_backwards ? count - 1 - *next : *next;
            ++*next;
        } while (!could_be(self, position, &self->registered->tensors[chosen[own]]));
    }
    return true;
}

static cs_status try_groups(const attempt *self) {
    cs_positions *positions = self->positions;
    if (!lay(self->earliest, self, false) || !lay(self->latest, self, true))
        return CS_OK;
    for (size_t i = 0; i < positions->count; i++) {
        cs_trained *position = &positions->items[i];
        const char *name = self->registered->tensors[self->earliest[i]].name;
        if (!position->has_state)
            continue;
        if (!position->name)
            CS_TRY(cs_copy_string(&position->name, name));
        positions->is_ambiguous |=
            self->earliest[i] != self->latest[i] || strcmp(position->name, name) != 0;
    }
    positions->is_identified = true;
    return CS_OK;
}

cs_status cs_positions_try(cs_positions *self, const cs_catalog *registered) {
    if (self->has_names || self->group_count > 2)
        return CS_OK;
    size_t *chosen;
    CS_TRY(CS_NEW(chosen, 2 * self->count));
    attempt one = {self, registered, .earliest = chosen, .latest = chosen + self->count};
    cs_status status = self->group_count == 1 ? try_groups(&one) : CS_OK;
    for (size_t i = 0; self->group_count == 2 && status == CS_OK && i < CS_LENGTH(undecayed); i++) {
        one.undecayed = undecayed[i];
        status = try_groups(&one);
    }
    free(chosen);
    return status;
}

cs_status cs_positions_verdict(const cs_positions *self) {
    if (self->is_ambiguous)
        return cs_fail(CS_UNSUPPORTED,
                       "it does not name its %zu parameters, and as some were frozen, they could "
                       "be several sets of the model's",
                       self->count);
    if (!self->is_identified)
        return cs_fail(CS_UNSUPPORTED,
                       "it does not name its %zu parameters, and they are not the model's in "
                       "order, as one group or as two with and without weight decay",
                       self->count);
    return CS_OK;
}

static cs_status take_moments(cs_tensor *tensor, const cs_positions *self,
                              const cs_trained *position) {
    for (cs_role role = CS_EXP_AVG; role <= CS_EXP_AVG_SQ; role++) {
        cs_leaf *leaf = &self->state->leaves[position->leaf + role - CS_EXP_AVG];
        if (!has_shape(leaf, &tensor->shape) || tensor->dtype[role] != CS_NO_DTYPE ||
            !cs_role_allows(role, tensor->dtype[CS_WORKING], leaf->dtype))
            return cs_fail(CS_UNSUPPORTED, "%s, of %s %s, does not suit %s", leaf->name,
                           cs_dtype_name(leaf->dtype), cs_shape_label(&leaf->shape).text,
                           tensor->name);
        CS_TRY(cs_blame(cs_leaf_check_coverage(leaf, &self->state->store), "%s", leaf->name));
        tensor->dtype[role] = leaf->dtype;
        self->state->roles[tensor->origin][role] = leaf;
    }
    return CS_OK;
}

static cs_status assign(const cs_positions *self, cs_catalog *catalog) {
    for (const cs_trained *one = self->items; one < self->items + self->count; one++) {
        size_t index;
        if (!one->has_state)
            continue;
        if (!cs_catalog_find(catalog, one->name, &index))
            return cs_fail(CS_UNSUPPORTED, "it has state for %s, which is not among the weights",
                           one->name);
        CS_TRY(take_moments(&catalog->tensors[index], self, one));
    }
    return CS_OK;
}

cs_status cs_positions_assign(const cs_positions *self, cs_catalog *catalog) {
    cs_status status = assign(self, catalog);
    if (status == CS_OK)
        catalog->train = (cs_train_state){
            .present = true, .step = self->step, .updates = self->step, .adam = self->adam};
    for (size_t i = 0; status != CS_OK && i < catalog->count; i++)
        catalog->tensors[i].dtype[CS_EXP_AVG] = catalog->tensors[i].dtype[CS_EXP_AVG_SQ] =
            CS_NO_DTYPE;
    return status;
}
