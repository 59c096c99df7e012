#include "plan/export.h"

#include "base/context.h"
#include "cpu/cast.h"
#include "dialect/dialect.h"

/* ---- The target as a store ---- */

/* Its tensors have the indices of the target's. */
typedef struct {
    cs_store store;
    cs_catalog catalog;
    const cs_plan *plan; /* as it was */
    cs_report *report;
    cs_role (*sources)[CS_ROLE_COUNT]; /* by tensor: the role of the input that each is made of */
} cast_store;

static cs_ref source_of(cs_ref tensor) {
    const cast_store *self = (const cast_store *)tensor.store;
    return (cs_ref){self->store.inner, cs_ref_tensor(tensor)->origin,
                    self->sources[tensor.index][tensor.role]};
}

static cs_status cast(void *to, cs_ref tensor, cs_range range, const void *input,
                      cs_scratch scratch) {
    (void)scratch;
    const cast_store *self = (const cast_store *)tensor.store;
    cs_cast_counts counts = {0};
    cs_cast(to, cs_ref_dtype(tensor), input, cs_ref_dtype(source_of(tensor)),
            cs_range_length(range), self->plan->options.clamp, &counts);
    return cs_plan_account(self->report, self->plan, tensor.index, tensor.role, counts);
}

static cs_status list(cs_ref tensor, const cs_piece_query *query) {
    cs_piece piece = cs_piece_whole(tensor);
    piece.source = source_of(tensor);
    piece.is_exclusive =
        tensor.role != CS_MASTER ||
        source_of((cs_ref){tensor.store, tensor.index, CS_WORKING}).role != piece.source.role;
    if (cs_ref_dtype(piece.source) != cs_ref_dtype(tensor))
        piece.compute = cast;
    return query->visit(query->user, &piece);
}

static void free_store(cs_store *store) {
    cast_store *self = (cast_store *)store;
    cs_catalog_free(&self->catalog);
    free(self->sources);
    free(self);
}

/* Returns whether the tensor had a master that the output will lack. */
static bool settle_master(cs_tensor *tensor, cs_role *sources, const cs_exporter *exporter,
                          bool is_cast) {
    cs_dtype *dtypes = tensor->dtype;
    if (dtypes[CS_MASTER] != CS_NO_DTYPE && exporter->masters == CS_MASTERS_AS_WEIGHTS) {
        if (!is_cast) {
            dtypes[CS_WORKING] = dtypes[CS_MASTER];
            sources[CS_WORKING] = sources[CS_MASTER];
        }
        dtypes[CS_MASTER] = CS_NO_DTYPE;
        return true;
    }
    bool needs_one = exporter->masters == CS_MASTERS_WITH_MOMENTS
                         ? dtypes[CS_EXP_AVG] != CS_NO_DTYPE
                         : exporter->masters == CS_MASTERS_ALWAYS && !tensor->is_buffer;
    if (needs_one && dtypes[CS_MASTER] == CS_NO_DTYPE && cs_dtype_is_castable(dtypes[CS_WORKING])) {
        dtypes[CS_MASTER] = CS_F32;
        sources[CS_MASTER] = sources[CS_WORKING];
    }
    return false;
}

static cs_status fill_catalog(cast_store *self, const cs_exporter *exporter) {
    const cs_plan *plan = self->plan;
    const cs_catalog *target = &plan->target;
    CS_TRY(CS_NEW(self->sources, target->count));
    for (const cs_flow *flow = plan->flows; flow < plan->flows + plan->flow_count; flow++)
        for (int r = 0; r < flow->role_count; r++)
            self->sources[flow->tensor][flow->roles[r]] = flow->source_role;
    bool is_cast = plan->options.dtype != CS_NO_DTYPE, had_masters = false;
    for (size_t i = 0; i < target->count; i++) {
        cs_tensor tensor = target->tensors[i];
        tensor.split = (cs_split){0};
        tensor.rounds_to = CS_NO_DTYPE;
        had_masters |= settle_master(&tensor, self->sources[i], exporter, is_cast);
        CS_TRY(cs_catalog_add(&self->catalog, tensor.name, &tensor));
    }
    if (had_masters)
        cs_note(&plan->source->context, "{format} %s has one copy of the weights, %s",
                exporter->name,
                is_cast ? CS_NAME_OPTIONS("so the fp32 masters are left out; without {dtype}, "
                                          "they are that copy")
                        : "and the fp32 masters are that copy");
    for (size_t i = 0; i < target->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(target, i);
        CS_TRY(cs_pairs_add(&self->catalog.ties, tie.alias, tie.tensor));
    }
    return CS_OK;
}

static cs_status wrap_in_casts(cs_export *self, const cs_exporter *exporter, cs_report *report) {
    static const cs_store_ops ops = {.list = list, .free = free_store};
    cast_store *store;
    CS_TRY(CS_NEW(store, 1));
    *store = (cast_store){cs_store_around(self->plan->store, &ops, &store->catalog),
                          .plan = self->original, .report = report};
    cs_catalog_init(&store->catalog);
    self->plan->store = &store->store;
    return fill_catalog(store, exporter);
}

/* ---- The views ---- */

static cs_status refuse_model(const cs_plan *plan, const cs_exporter *exporter) {
    const cs_checkpoint *source = plan->source;
    const char *path = source->contents.path;
    if (!cs_side_files_config(&source->side_files))
        return cs_fail(CS_INVALID, "%s: {format} %s needs the model's config; name it with {base}",
                       path, exporter->name);
    if (source->model.family)
        return cs_fail(CS_INVALID, "%s: {format} %s takes only a whole model, not a part of one",
                       path, exporter->name);
    return cs_fail(CS_UNSUPPORTED,
                   "%s: there are no rules for the model_type %s, and {format} %s needs them", path,
                   source->model.outline.model_type, exporter->name);
}

static cs_status change_form(cs_export *self, const cs_exporter *exporter) {
    const cs_plan *plan = self->original;
    const cs_model *model = cs_plan_model(plan);
    if (!model->family || plan->target.is_excerpt || cs_catalog_is_adapter(&plan->target)) {
        if (!exporter->takes_any_model)
            return refuse_model(plan, exporter);
        cs_note(
            &plan->source->context,
            "no rules say what these tensors are called in a trainer, so they keep their names");
        return CS_OK;
    }
    cs_form form = exporter->form == CS_FROM_MEMORY_FORM ? model->memory_form : model->saved_form;
    CS_TRY(cs_model_in_form(&self->model, model, form, false));
    self->model.quantized &= !plan->config_edits.drops_quantization;
    self->model.tied &= !plan->config_edits.unties;
    return form == model->form ? CS_OK : cs_change_form(&self->plan->store, model, &self->model);
}

static cs_status arrange(cs_export *self, const cs_exporter *exporter) {
    cs_view *view;
    CS_TRY(cs_view_wrap(&view, &self->plan->store));
    CS_TRY(exporter->arrange(view, &self->model));
    return cs_view_end(view);
}

/* ---- The plan that copies the outermost view ---- */

static cs_status add_flow(cs_plan *plan, size_t index, cs_role role) {
    const cs_tensor *tensor = &plan->target.tensors[index];
    cs_dtype dtype = tensor->dtype[role];
    if (dtype == CS_NO_DTYPE)
        return CS_OK;
    if (cs_dtype_bits(dtype) < 8)
        return cs_fail(CS_UNSUPPORTED, "%s is in %s, which is not written for another trainer",
                       tensor->name, cs_dtype_name(dtype));
    CS_TRY(CS_GROW(plan->flows, plan->flow_count));
    plan->flows[plan->flow_count++] = (cs_flow){index, role, dtype, {role}, .role_count = 1};
    return CS_OK;
}

static cs_status retarget(cs_plan *plan) {
    const cs_catalog *input = plan->input = plan->store->catalog;
    for (size_t i = 0; i < input->count; i++) {
        cs_tensor tensor = input->tensors[i];
        tensor.origin = i;
        CS_TRY(cs_catalog_add(&plan->target, tensor.name, &tensor));
    }
    for (size_t i = 0; i < input->ties.keys.count; i++) {
        cs_tie_info tie = cs_catalog_tie(input, i);
        CS_TRY(cs_pairs_add(&plan->target.ties, tie.alias, tie.tensor));
    }
    CS_TRY(CS_NEW(plan->flows, 0));
    CS_FOR_EACH_ROLE (role)
        for (size_t i = 0; i < input->count; i++)
            CS_TRY(add_flow(plan, i, role));
    return CS_OK;
}

cs_status cs_export_begin(cs_export *self, cs_plan *plan, const cs_exporter *exporter,
                          cs_report *report) {
    CS_TRY(CS_NEW(self->original, 1));
    *self->original = *plan;
    self->plan = plan;
    cs_catalog_init(&plan->target);
    plan->target.train = self->original->target.train;
    plan->flows = NULL;
    plan->flow_count = 0;
    const char *path = plan->source->contents.path;
    CS_TRY(wrap_in_casts(self, exporter, report));
    CS_TRY(change_form(self, exporter));
    CS_TRY(cs_blame(arrange(self, exporter), "%s", path));
    return cs_blame(retarget(plan), "%s", path);
}

void cs_export_free(cs_export *self) {
    cs_plan *plan = self->plan;
    if (!plan)
        return;
    cs_store_free(plan->store, self->original->store);
    cs_catalog_free(&plan->target);
    free(plan->flows);
    cs_model_free(&self->model);
    *plan = *self->original;
    free(self->original);
}
