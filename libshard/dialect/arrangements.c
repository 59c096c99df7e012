/* The ways of fusing tensors that several dialects share. */
#include "dialect/table.h"

#include "base/memory.h"

static int64_t columns_of(const cs_rule *rule) {
    return rule->shape.ndim > 1 ? rule->shape.dims[1] : 1;
}

void cs_qkv_by_group(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    int64_t groups = model->kv_heads, queries = model->heads / CS_MAX(groups, 1);
    cs_shape fused = {4, {groups, queries + 2, model->head_size, columns_of(rule)}}, own = fused;
    own.dims[1] = rule->slot == CS_QUERY ? queries : 1;
    self->shape.dims[0] = groups * (queries + 2) * model->head_size;
    self->link = cs_link_of(cs_region_of(0, &own), cs_region_of(0, &fused));
    self->link.from.box.size[1] = own.dims[1];
    self->link.from.box.offset[1] = rule->slot == CS_QUERY ? 0 : queries + (rule->slot == CS_VALUE);
}

void cs_gate_then_up(cs_arrangement *self, const cs_rule *rule, const cs_model *model) {
    (void)model;
    self->shape.dims[0] *= 2;
    self->link.from.shape = self->shape;
    self->link.from.box.offset[0] = rule->slot == CS_UP ? rule->shape.dims[0] : 0;
}
