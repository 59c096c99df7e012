#include "train/model/modules.h"

static cs_status form(cs_subgroup **subgroup, cs_group *group, int size, int stride) {
    return size > 1 ? CS_COLLECTIVE(group, split, subgroup, size, stride) : CS_OK;
}

cs_status cs_process_groups_create(cs_process_groups *groups, cs_group *group,
                                   const cs_network *network) {
    cs_mesh mesh = network->mesh;
    *groups = (cs_process_groups){.device = group->device, .comm = group->comm};
    CS_TRY(form(&groups->dp, group, mesh.dp, mesh.tp));
    CS_TRY(form(&groups->tp, group, mesh.tp, 1));
    if (network->kv_sharers < mesh.tp)
        return form(&groups->kv, group, network->kv_sharers, 1);
    groups->kv = groups->tp;
    return CS_OK;
}

cs_status cs_process_groups_wait(const cs_process_groups *groups) {
    cs_comm_event event;
    CS_TRY(CS_COLLECTIVE(groups, record_event, &event));
    return CS_COLLECTIVE(groups, wait_event, event);
}

/* The collectives first: only their wait can tell that a peer is gone. */
cs_status cs_process_groups_synchronize(const cs_process_groups *groups) {
    CS_TRY(groups->comm->collectives->wait(groups->comm));
    return groups->device->kernels->finish(groups->device);
}

cs_linear cs_linear_of(const cs_pass *pass, const cs_module *module, const void *x,
                       bool inputs_first) {
    int64_t outputs = inputs_first ? module->columns : module->rows;
    return (cs_linear){.module = module,
                       .inputs_first = inputs_first,
                       .rows = pass->memory->tokens,
                       .inputs = inputs_first ? module->rows : module->columns,
                       .outputs = outputs,
                       .x = x,
                       .y_stride = outputs};
}

cs_status cs_linear_forward(const cs_pass *pass, void *y, cs_dtype y_dtype, const cs_linear *map) {
    const cs_module *module = map->module;
    cs_matmul product = {pass->memory->dtype,
                         map->rows,
                         map->outputs,
                         map->inputs,
                         y,
                         y_dtype,
                         map->y_stride,
                         .a = {map->x, map->inputs, false},
                         .b = {module->weight, module->columns, !map->inputs_first},
                         .bias = map->defers_bias ? NULL : module->bias};
    return CS_MATH(pass, matmul, &product);
}

cs_status cs_linear_backward_input(const cs_pass *pass, void *dx, bool accumulate, const void *dy,
                                   const cs_linear *map) {
    cs_matmul product = {pass->memory->dtype,
                         map->rows,
                         map->inputs,
                         map->outputs,
                         dx,
                         pass->memory->dtype,
                         map->inputs,
                         .a = {dy, map->y_stride, false},
                         .b = {map->module->weight, map->module->columns, map->inputs_first},
                         .accumulate = accumulate};
    return CS_MATH(pass, matmul, &product);
}

cs_status cs_linear_backward_weights(const cs_pass *pass, const void *dy, const cs_linear *map) {
    const cs_module *module = map->module;
    cs_operand inputs = {map->x, map->inputs, map->inputs_first};
    cs_operand outputs = {dy, map->y_stride, !map->inputs_first};
    cs_matmul product = {pass->memory->dtype,
                         module->rows,
                         module->columns,
                         map->rows,
                         module->dweight,
                         CS_F32,
                         module->columns,
                         .a = map->inputs_first ? inputs : outputs,
                         .b = map->inputs_first ? outputs : inputs,
                         .accumulate = true};
    CS_TRY(CS_MATH(pass, matmul, &product));
    if (!module->dbias)
        return CS_OK;
    return CS_MATH(pass, add_rows, module->dbias, dy, pass->memory->dtype, map->rows, map->outputs);
}

cs_norm cs_norm_of(const cs_pass *pass, const cs_module *module, const void *x, float *statistics,
                   int64_t groups, int64_t width) {
    const cs_architecture *architecture = &pass->network->architecture;
    return (cs_norm){.dtype = pass->memory->dtype,
                     .rows = pass->memory->tokens * groups,
                     .width = width,
                     .rms = architecture->rms_norm,
                     .epsilon = architecture->norm_epsilon,
                     .x = x,
                     .weight = module->weight,
                     .bias = module->bias,
                     .statistics = statistics};
}

cs_status cs_norm_backward(const cs_pass *pass, void *dx, bool accumulate, const void *dy,
                           const cs_module *module, const cs_norm *norm) {
    cs_norm_gradients gradients = {dx, accumulate, module->dweight, module->dbias};
    return CS_MATH(pass, norm_backward, &gradients, dy, norm);
}

cs_dropout cs_dropout_at(const cs_pass *pass, cs_dropout_kind kind, int layer) {
    const cs_architecture *architecture = &pass->network->architecture;
    float rate = kind == CS_DROP_EMBEDDING ? architecture->embedding_dropout
                 : kind == CS_DROP_SCORES  ? architecture->attention_dropout
                                           : architecture->residual_dropout;
    if (!pass->training || rate <= 0)
        return (cs_dropout){0};
    uint64_t key = cs_random(cs_random(pass->dropout_key, (uint64_t)layer), kind);
    return (cs_dropout){rate, key, pass->first_token};
}

cs_status cs_add(const cs_pass *pass, void *out, const void *base, const void *x, const void *bias,
                 cs_dropout dropout) {
    const cs_activations *memory = pass->memory;
    cs_residual sum = {memory->dtype, memory->tokens, pass->network->model.hidden, out, x, bias,
                       base,          dropout};
    return CS_MATH(pass, residual, &sum);
}

cs_status cs_tp_start_all_reduce(const cs_pass *pass, void *values, int64_t width) {
    const cs_process_groups *groups = pass->groups;
    if (!groups->tp)
        return CS_OK;
    return CS_COLLECTIVE(groups, all_reduce, groups->tp, values,
                         (size_t)(pass->memory->tokens * width), pass->memory->dtype);
}

cs_status cs_tp_wait(const cs_pass *pass) {
    return pass->groups->tp ? cs_process_groups_wait(pass->groups) : CS_OK;
}

cs_status cs_tp_all_reduce(const cs_pass *pass, void *values, int64_t width) {
    CS_TRY(cs_tp_start_all_reduce(pass, values, width));
    return cs_tp_wait(pass);
}
