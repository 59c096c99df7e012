/* A transformer layer: attention and then an MLP, each a branch beside the residual stream.
 *
 *     q, k, v = x Wq, x Wk, x Wv          [N, heads * head_size], with kv_heads for k and v
 *     y = attend(rope(q), rope(k), v) Wo  [N, hidden]
 *     y = (f(x Wgate) * x Wup) Wdown      [N, mlp] inside; without a gate, f(x Wup) Wdown
 *
 * Tensor parallelism is Megatron's. A branch's first projections are column-parallel and its last
 * is row-parallel, so each tp rank works on its own heads or features. Forward then all-reduces the
 * branch's output, and backward the gradient of its input. */
#include "train/model/modules.h"

#include <math.h>

typedef struct {
    const cs_pass *pass;
    const cs_activations *memory;
    const cs_module *modules;
    const cs_tape *tape;
    int number;
} layer;

static cs_linear linear(const layer *self, cs_slot slot, const void *x) {
    cs_linear map = cs_linear_of(self->pass, &self->modules[slot], x,
                                 self->pass->network->architecture.inputs_first);
    map.defers_bias = slot == CS_ATTENTION_OUT || slot == CS_DOWN;
    return map;
}

static cs_status project(const layer *self, void *y, cs_slot slot, const void *x) {
    cs_linear map = linear(self, slot, x);
    return self->modules[slot].weight ? cs_linear_forward(self->pass, y, self->memory->dtype, &map)
                                      : CS_OK;
}

/* For a branch's last projection. `dx` may be `x`. */
static cs_status row_parallel_backward(const layer *self, void *dx, const void *dy, cs_slot slot,
                                       const void *x) {
    cs_linear map = linear(self, slot, x);
    CS_TRY(cs_linear_backward_weights(self->pass, dy, &map));
    return cs_linear_backward_input(self->pass, dx, false, dy, &map);
}

typedef struct {
    cs_slot slot;
    const void *dy;
} column_gradient;

/* For a branch's first projections, which all read `x`. The gradients of their weights are computed
 * while that of `x` is summed over tp. */
static cs_status column_parallel_backward(const layer *self, const void *x,
                                          const column_gradient *gradients, int count) {
    void *dx = self->memory->dbranch_input;
    for (int i = 0; i < count; i++) {
        cs_linear map = linear(self, gradients[i].slot, x);
        CS_TRY(cs_linear_backward_input(self->pass, dx, i > 0, gradients[i].dy, &map));
    }
    CS_TRY(cs_tp_start_all_reduce(self->pass, dx, self->pass->network->model.hidden));
    for (int i = 0; i < count; i++) {
        cs_linear map = linear(self, gradients[i].slot, x);
        CS_TRY(cs_linear_backward_weights(self->pass, gradients[i].dy, &map));
    }
    return cs_tp_wait(self->pass);
}

/* ---- Attention ---- */

static cs_attention attention_of(const layer *self) {
    const cs_network *network = self->pass->network;
    const cs_architecture *architecture = &network->architecture;
    double scale =
        architecture->scale_by_head_size ? 1 / sqrt((double)network->model.head_size) : 1;
    return (cs_attention){
        .dtype = self->memory->dtype,
        .samples = self->memory->samples,
        .length = self->memory->length,
        .heads = network->heads,
        .kv_heads = network->kv_heads,
        .head_size = network->model.head_size,
        .window = architecture->windowed[self->number] ? architecture->window : 0,
        .scale = (float)(architecture->scale_by_layer ? scale / (self->number + 1) : scale),
        .dropout = cs_dropout_at(self->pass, CS_DROP_SCORES, self->number),
        .first_head = network->tp_index * network->heads,
        .q = self->tape->qkv.q,
        .k = self->tape->qkv.k,
        .v = self->tape->qkv.v,
        .q_stride = self->memory->q_stride,
        .kv_stride = self->memory->kv_stride,
        .out = self->tape->attended,
        .log_sums = self->tape->log_sums,
        .workspace = self->memory->workspace,
        .positions = self->memory->positions,
        .host_positions = self->pass->host_positions};
}

/* Queries and keys go the same way: a projection, perhaps a norm of each head, perhaps RoPE. */
typedef struct {
    cs_slot projection;
    const cs_module *norm_module;
    cs_norm norm;
    void *unnormed; /* NULL without a norm */
    cs_rotation rotation;
} head_path;

static head_path path_of(const layer *self, cs_slot projection, void *values) {
    const cs_network *network = self->pass->network;
    const cs_activations *memory = self->memory;
    bool is_query = projection == CS_QUERY;
    cs_norm_tape tape = is_query ? self->tape->query_norm : self->tape->key_norm;
    const cs_module *module = &self->modules[is_query ? CS_QUERY_NORM : CS_KEY_NORM];
    int64_t heads = is_query ? network->heads : network->kv_heads, size = network->model.head_size;
    return (head_path){projection,
                       module,
                       cs_norm_of(self->pass, module, tape.values, tape.statistics, heads, size),
                       tape.values,
                       {memory->dtype, memory->tokens, heads, size, values, heads * size, size,
                        memory->positions, memory->rope_table, false}};
}

static cs_status path_forward(const layer *self, void *y, cs_slot projection, const void *x) {
    head_path path = path_of(self, projection, y);
    CS_TRY(project(self, path.unnormed ? path.unnormed : y, projection, x));
    if (path.unnormed)
        CS_TRY(CS_MATH(self->pass, norm, y, &path.norm));
    return path.rotation.turns ? CS_MATH(self->pass, rotate, &path.rotation) : CS_OK;
}

/* In place, as far back as the projection's output. */
static cs_status path_backward(const layer *self, void *dy, cs_slot projection) {
    head_path path = path_of(self, projection, dy);
    path.rotation.backward = true;
    if (path.rotation.turns)
        CS_TRY(CS_MATH(self->pass, rotate, &path.rotation));
    return path.unnormed ? cs_norm_backward(self->pass, dy, false, dy, path.norm_module, &path.norm)
                         : CS_OK;
}

static cs_status attention_forward(const layer *self, void *y, const void *x) {
    const cs_qkv *qkv = &self->tape->qkv;
    if (self->modules[CS_QKV].weight) {
        CS_TRY(project(self, qkv->q, CS_QKV, x));
    } else {
        CS_TRY(path_forward(self, qkv->q, CS_QUERY, x));
        CS_TRY(path_forward(self, qkv->k, CS_KEY, x));
        CS_TRY(project(self, qkv->v, CS_VALUE, x));
    }
    cs_attention attention = attention_of(self);
    CS_TRY(CS_MATH(self->pass, attend, &attention));
    return project(self, y, CS_ATTENTION_OUT, self->tape->attended);
}

static cs_status attention_backward(const layer *self, const void *dy, const void *x) {
    const cs_qkv *d = &self->memory->dqkv;
    void *dattended = self->memory->dattended;
    CS_TRY(row_parallel_backward(self, dattended, dy, CS_ATTENTION_OUT, self->tape->attended));
    cs_attention attention = attention_of(self);
    CS_TRY(CS_MATH(self->pass, attend_backward, d->q, d->k, d->v, dattended, &attention));
    if (self->modules[CS_QKV].weight)
        return column_parallel_backward(self, x, &(column_gradient){CS_QKV, d->q}, 1);
    CS_TRY(path_backward(self, d->q, CS_QUERY));
    CS_TRY(path_backward(self, d->k, CS_KEY));
    return column_parallel_backward(
        self, x, (column_gradient[]){{CS_QUERY, d->q}, {CS_KEY, d->k}, {CS_VALUE, d->v}}, 3);
}

/* ---- The MLP ---- */

static cs_activation activation_of(const layer *self) {
    const cs_network *network = self->pass->network;
    const cs_tape *tape = self->tape;
    return (cs_activation){self->memory->dtype, self->memory->tokens * network->mlp,
                           network->architecture.nonlinearity, tape->gate ? tape->gate : tape->up,
                           tape->gate ? tape->up : NULL};
}

/* With a NULL `y`, it stops where backward has what it needs. */
static cs_status mlp_forward(const layer *self, void *y, const void *x) {
    CS_TRY(project(self, self->tape->gate, CS_GATE, x));
    CS_TRY(project(self, self->tape->up, CS_UP, x));
    if (!y)
        return CS_OK;
    cs_activation activation = activation_of(self);
    CS_TRY(CS_MATH(self->pass, activate, self->memory->wide, &activation));
    return project(self, y, CS_DOWN, self->memory->wide);
}

/* The activated values are cheaper to compute again than to keep. Gradients replace the tape. */
static cs_status mlp_backward(const layer *self, const void *dy, const void *x) {
    void *wide = self->memory->wide, *gate = self->tape->gate, *up = self->tape->up;
    cs_activation activation = activation_of(self);
    CS_TRY(CS_MATH(self->pass, activate, wide, &activation));
    CS_TRY(row_parallel_backward(self, wide, dy, CS_DOWN, wide));
    CS_TRY(CS_MATH(self->pass, activate_backward, gate ? gate : up, gate ? up : NULL, wide,
                   &activation));
    return column_parallel_backward(self, x, (column_gradient[]){{CS_UP, up}, {CS_GATE, gate}},
                                    gate ? 2 : 1);
}

/* ---- A branch with its norm and its sum: x + branch(norm(x)), or norm(x + branch(x)) ---- */

typedef struct {
    cs_status (*forward)(const layer *self, void *y, const void *x);
    cs_status (*backward)(const layer *self, const void *dy, const void *x);
    cs_slot norm, last;
    cs_dropout_kind kind;
} branch;

static const branch attention_branch = {attention_forward, attention_backward, CS_ATTENTION_NORM,
                                        CS_ATTENTION_OUT, CS_DROP_ATTENTION};
static const branch mlp_branch = {mlp_forward, mlp_backward, CS_MLP_NORM, CS_DOWN, CS_DROP_MLP};

static cs_norm norm_of(const layer *self, const branch *part, cs_norm_tape tape, const void *x) {
    const cs_network *network = self->pass->network;
    return cs_norm_of(self->pass, &self->modules[part->norm],
                      network->architecture.norm_after ? tape.values : x, tape.statistics, 1,
                      network->model.hidden);
}

/* `y` may be NULL if the norm comes first. */
static cs_status block_forward(const layer *self, void *y, const branch *part, cs_norm_tape tape,
                               const void *x) {
    const cs_pass *pass = self->pass;
    bool after = pass->network->architecture.norm_after;
    void *result = y ? self->memory->branch : NULL;
    cs_norm norm = norm_of(self, part, tape, x);
    if (!after)
        CS_TRY(CS_MATH(pass, norm, tape.values, &norm));
    CS_TRY(part->forward(self, result, after ? x : tape.values));
    if (!y)
        return CS_OK;
    CS_TRY(cs_tp_all_reduce(pass, result, norm.width));
    CS_TRY(cs_add(pass, after ? tape.values : y, x, result, self->modules[part->last].bias,
                  cs_dropout_at(pass, part->kind, self->number)));
    return after ? CS_MATH(pass, norm, y, &norm) : CS_OK;
}

static cs_status block_backward(const layer *self, const branch *part, cs_norm_tape tape,
                                const void *x) {
    const cs_pass *pass = self->pass;
    bool after = pass->network->architecture.norm_after;
    void *dresidual = self->memory->dresidual, *dinput = self->memory->dbranch_input;
    const cs_module *norm_module = &self->modules[part->norm];
    cs_norm norm = norm_of(self, part, tape, x);
    if (after)
        CS_TRY(cs_norm_backward(pass, dresidual, false, dresidual, norm_module, &norm));
    cs_dropout dropout = cs_dropout_at(pass, part->kind, self->number);
    void *dresult = dropout.rate > 0 ? self->memory->branch : dresidual;
    if (dropout.rate > 0)
        CS_TRY(cs_add(pass, dresult, NULL, dresidual, NULL, dropout));
    CS_TRY(part->backward(self, dresult, after ? x : tape.values));
    return after ? cs_add(pass, dresidual, dresidual, dinput, NULL, (cs_dropout){0})
                 : cs_norm_backward(pass, dresidual, true, dinput, norm_module, &norm);
}

cs_status cs_layer_forward(const cs_pass *pass, const cs_module *modules, int number, bool output) {
    const cs_tape *tape = &pass->memory->tapes[number];
    layer self = {pass, pass->memory, modules, tape, number};
    bool whole = output || pass->network->architecture.norm_after;
    CS_TRY(
        block_forward(&self, tape->middle, &attention_branch, tape->attention_norm, tape->input));
    return block_forward(&self, whole ? tape[1].input : NULL, &mlp_branch, tape->mlp_norm,
                         tape->middle);
}

cs_status cs_layer_backward(const cs_pass *pass, const cs_module *modules, int number) {
    const cs_tape *tape = &pass->memory->tapes[number];
    layer self = {pass, pass->memory, modules, tape, number};
    CS_TRY(block_backward(&self, &mlp_branch, tape->mlp_norm, tape->middle));
    return block_backward(&self, &attention_branch, tape->attention_norm, tape->input);
}
