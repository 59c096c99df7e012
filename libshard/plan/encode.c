/* A plan as bytes. There is one list of its fields, for the ranks that receive a plan and for the
 * journal that knows a job by it. So a field that is forgotten here does not just let another job
 * resume, which nobody would notice: it also fails to reach the ranks. */
#include "plan/plan.h"

#include "models/families/families.h"

#include <stdlib.h>

static void remember_split(cs_split *split, cs_memo *memo) {
    CS_MEMO(memo, split->count);
    CS_MEMO_ARRAY(memo, split->placements, (size_t)split->count);
    CS_MEMO(memo, split->section_axis);
    CS_MEMO(memo, split->section_count);
    CS_MEMO_ARRAY(memo, split->repeat, split->section_count);
    CS_MEMO_ARRAY(memo, split->sections, split->section_count);
    CS_MEMO(memo, split->head_size);
}

/* Its fingerprints are a result of the job. */
static void remember_tensor(cs_tensor *tensor, cs_memo *memo) {
    cs_memo_string(memo, &tensor->name);
    CS_MEMO(memo, tensor->shape.ndim);
    CS_MEMO_ARRAY(memo, tensor->shape.dims, (size_t)tensor->shape.ndim);
    CS_MEMO(memo, tensor->is_buffer);
    CS_MEMO(memo, tensor->dtype);
    remember_split(&tensor->split, memo);
    CS_MEMO(memo, tensor->file);
    CS_MEMO(memo, tensor->origin);
}

static void remember_train_state(cs_train_state *train, cs_memo *memo) {
    CS_MEMO(memo, train->present);
    CS_MEMO(memo, train->step);
    CS_MEMO(memo, train->updates);
    CS_MEMO(memo, train->adam_lead);
    CS_MEMO(memo, train->loss_scale);
    CS_MEMO(memo, train->clean_steps);
    CS_MEMO(memo, train->samples);
    CS_MEMO(memo, train->data);
    CS_MEMO(memo, train->order);
    CS_MEMO(memo, train->global_batch);
    CS_MEMO(memo, train->lr);
    CS_MEMO(memo, train->adam.values);
    CS_MEMO(memo, train->adam.basis);
    CS_MEMO(memo, train->run.length);
    CS_MEMO_ARRAY(memo, train->run.strings, train->run.length);
}

/* The stem and the family are static strings, which are found again by their text. */
static void remember_kind(cs_catalog *catalog, cs_memo *memo) {
    char *stem = (char *)catalog->stem, *family = (char *)(catalog->family ? catalog->family : "");
    cs_memo_string(memo, &stem);
    cs_memo_string(memo, &family);
    if (!memo->recalls)
        return;
    const cs_family *known = cs_family_find(family);
    catalog->family = known ? known->model_type : NULL;
    catalog->stem = cs_stem_of(stem ? stem : "");
    free(stem);
    free(family);
}

void cs_catalog_remember(cs_catalog *catalog, cs_memo *memo) {
    for (size_t i = 0; CS_MEMO_HAS(memo, catalog->tensors, catalog->count, i); i++)
        remember_tensor(&catalog->tensors[i], memo);
    cs_memo_names(memo, &catalog->ties.keys);
    cs_memo_names(memo, &catalog->ties.values);
    cs_memo_names(memo, &catalog->metadata.keys);
    cs_memo_names(memo, &catalog->metadata.values);
    cs_memo_names(memo, &catalog->side_files);
    CS_MEMO(memo, catalog->mesh);
    CS_MEMO(memo, catalog->layout);
    remember_kind(catalog, memo);
    CS_MEMO(memo, catalog->is_excerpt);
    CS_MEMO(memo, catalog->is_compressed);
    remember_train_state(&catalog->train, memo);
}

static void remember_flow(cs_flow *flow, cs_memo *memo) {
    CS_MEMO(memo, flow->tensor);
    CS_MEMO(memo, flow->source_role);
    CS_MEMO(memo, flow->source_dtype);
    CS_MEMO(memo, flow->roles);
    CS_MEMO(memo, flow->role_count);
}

static void remember_dequantization(cs_dequantization *wanted, cs_memo *memo) {
    cs_memo_names(memo, &wanted->fp8);
    cs_memo_names(memo, &wanted->mxfp4);
    CS_MEMO(memo, wanted->declared.block_count);
    CS_MEMO(memo, wanted->declared.blocks);
    CS_MEMO(memo, wanted->is_whole);
}

void cs_plan_remember(cs_plan *plan, cs_memo *memo) {
    remember_dequantization(&plan->dequantization, memo);
    cs_memo_names(memo, &plan->borrowed.names);
    if (plan->borrowed.names.count > 0) {
        cs_memo_string(memo, &plan->borrowed.base);
        remember_dequantization(&plan->borrowed.dequantization, memo);
    }
    cs_catalog_remember(&plan->target, memo);
    for (size_t i = 0; CS_MEMO_HAS(memo, plan->flows, plan->flow_count, i); i++)
        remember_flow(&plan->flows[i], memo);
    CS_MEMO(memo, plan->options.dtype);
    CS_MEMO(memo, plan->options.clamp);
    CS_MEMO(memo, plan->training);
    CS_MEMO(memo, plan->config_edits);
}
