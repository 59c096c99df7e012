/* Reading the groups and the state of an optimizer's state_dict(). */
#include "torch/positions.h"

#include "base/input_limits.h"
#include "torch/adam.h"

void cs_positions_free(cs_positions *self) {
    for (size_t i = 0; i < self->count; i++)
        free(self->items[i].name);
    free(self->items);
}

static cs_status take_step(cs_positions *self, double step) {
    if (!(step >= 0 && step < 0x1p53))
        return cs_fail(CS_DAMAGED, "its step is not a count");
    /* A parameter that went without gradients lags behind. */
    self->step = CS_MAX(self->step, (int64_t)step);
    return CS_OK;
}

/* Since PyTorch 2.6, an optimizer that was given named_parameters() records the names. */
static cs_status read_group(cs_positions *self, const cs_py *group) {
    const cs_py *numbers = cs_py_get(group, "params"), *names = cs_py_get(group, "param_names");
    for (size_t i = 0; i < cs_py_length(numbers); i++) {
        int64_t number;
        if (!cs_py_integer(cs_py_item(numbers, i), &number) || number != (int64_t)self->count)
            return cs_fail(CS_UNSUPPORTED, "its groups do not number their parameters in order");
        if (self->count == CS_MAX_TENSORS)
            return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("tensors", CS_MAX_TENSORS));
        CS_TRY(CS_GROW(self->items, self->count));
        cs_trained *position = &self->items[self->count++];
        *position = (cs_trained){.group = self->group_count};
        const char *name = cs_py_string(cs_py_item(names, i));
        self->has_names &= name != NULL;
        if (name)
            CS_TRY(cs_copy_string(&position->name, name));
    }
    self->group_count++;
    double step; /* Apex's Adam counts for a whole group */
    return cs_py_number(cs_py_get(group, "step"), &step) ? take_step(self, step) : CS_OK;
}

cs_status cs_positions_read_groups(cs_positions *self, const cs_py *groups) {
    self->has_names = true;
    for (size_t i = 0; i < cs_py_length(groups); i++)
        CS_TRY(read_group(self, cs_py_item(groups, i)));
    if (self->count == 0)
        return cs_fail(CS_UNSUPPORTED, "it lists no groups of parameters");
    self->is_identified = self->has_names;
    cs_adam_take_groups(&self->adam, groups);
    return CS_OK;
}

cs_status cs_positions_add_state(cs_positions *self, size_t index) {
    self->items[index].leaf = self->state->count;
    for (cs_role role = CS_EXP_AVG; role <= CS_EXP_AVG_SQ; role++) {
        cs_leaf *leaf;
        cs_label name = cs_label_printf("%s of parameter %zu", cs_role_name(role), index);
        CS_TRY(cs_state_add_leaf(&leaf, self->state, name.text, 0));
    }
    self->items[index].has_state = true;
    return CS_OK;
}

static cs_status check_slots(const cs_py *entry) {
    for (size_t i = 0; i < cs_py_entries(entry); i++) {
        const char *slot = cs_py_string(cs_py_key(entry, i));
        if (cs_torch_is_tensor(cs_py_value(entry, i)) &&
            !cs_is_among(slot, CS_WORDS("step", "exp_avg", "exp_avg_sq")))
            return cs_fail(CS_UNSUPPORTED, "it has %s, which plain Adam has not",
                           slot ? slot : "a tensor");
    }
    if (!cs_py_get(entry, "exp_avg") || !cs_py_get(entry, "exp_avg_sq"))
        return cs_fail(CS_UNSUPPORTED, "it lacks one of Adam's moments, exp_avg and exp_avg_sq");
    return CS_OK;
}

cs_status cs_positions_read_state(cs_positions *self, const cs_torch_archive *archive,
                                  const cs_py *entries, cs_moment_fn *add, void *user) {
    for (size_t i = 0; i < cs_py_entries(entries); i++) {
        const cs_py *entry = cs_py_value(entries, i), *counter = cs_py_get(entry, "step");
        int64_t index;
        if (!cs_py_integer(cs_py_key(entries, i), &index) || (uint64_t)index >= self->count)
            return cs_fail(CS_DAMAGED, "it has state for a parameter that is in no group");
        if (cs_py_entries(entry) == 0)
            continue;
        CS_TRY(check_slots(entry));
        double step = 0;
        if (counter)
            CS_TRY(cs_blame(cs_torch_number(&step, archive, counter), "its step"));
        CS_TRY(take_step(self, step));
        if (!self->items[index].has_state)
            CS_TRY(cs_positions_add_state(self, (size_t)index));
        cs_leaf *leaf = &self->state->leaves[self->items[index].leaf];
        for (cs_role role = CS_EXP_AVG; role <= CS_EXP_AVG_SQ; role++, leaf++)
            CS_TRY(
                cs_blame(add(user, leaf, cs_py_get(entry, cs_role_name(role))), "%s", leaf->name));
    }
    return CS_OK;
}
