/* The mean of several sources. Each further source gets a plan of its own, which gives it the names
 * and the form of the first's target, whatever its format, dialect, wrapper or adapter. The tensors
 * are then paired by name. */
#include "plan/plan.h"

#include "base/context.h"
#include "base/memory.h"

#include <math.h>
#include <string.h>

static cs_status check_options(const cs_plan *plan) {
    const cs_mean *mean = &plan->options.mean;
    if (plan->options.goal != CS_MERGE)
        return cs_fail(CS_INVALID, "only a merge takes several sources");
    for (size_t k = 0; k < mean->count; k++) {
        bool is_repeated = mean->others[k] == plan->source;
        for (size_t earlier = 0; earlier < k; earlier++)
            is_repeated |= mean->others[k] == mean->others[earlier];
        if (is_repeated)
            return cs_fail(CS_INVALID, "each source of a mean needs a handle of its own");
    }
    double total = mean->weights ? 0 : 1;
    for (size_t k = 0; mean->weights && k <= mean->count; k++)
        total += mean->weights[k] >= 0 ? mean->weights[k] : NAN;
    if (!isfinite(total) || total == 0)
        return cs_fail(CS_INVALID, "{weights} must be finite, not negative, and not all 0");
    return CS_OK;
}

/* Tensors of equal shapes can still be divided into other heads. */
static cs_status compare_configs(const cs_model *a, const cs_model *b) {
    const char *type = a->outline.model_type, *other = b->outline.model_type;
    if (*type && *other && strcmp(type, other) != 0)
        return cs_fail(CS_DAMAGED, "the model_type is %s in one, and %s in the other", type, other);
    if (a->family && b->family && (a->heads != b->heads || a->kv_heads != b->kv_heads))
        return cs_fail(CS_DAMAGED, "their configs have other numbers of attention heads");
    return CS_OK;
}

static cs_status refuse_lone(const cs_plan *owner, const char *name) {
    return cs_fail(CS_DAMAGED, "only %s has %s", owner->source->contents.path, name);
}

/* Makes the tensors of `peer` term number `source` of the plan's. */
static cs_status pair(cs_plan *plan, const cs_plan *peer, size_t source) {
    const cs_catalog *ours = &plan->target, *theirs = &peer->target;
    CS_TRY(compare_configs(&plan->source->model, &peer->source->model));
    for (size_t i = 0, index; i < ours->count; i++) {
        const char *name = ours->tensors[i].name;
        if (!cs_catalog_find(theirs, name, &index))
            return refuse_lone(plan, name);
        cs_term term = {{peer->store, theirs->tensors[index].origin, CS_WORKING},
                        .is_alias = strcmp(name, theirs->tensors[index].name) != 0};
        if (source == 0)
            term.tensor.store = plan->store->inner;
        CS_TRY(cs_mean_set_term(plan->store, ours->tensors[i].origin, source, term));
    }
    for (size_t i = 0, index; i < theirs->count; i++) {
        const char *name = theirs->tensors[i].name;
        if (cs_pairs_get(&ours->ties, name))
            return cs_fail(CS_DAMAGED,
                           "the first ties %s, and the second has it apart; if both tie it, name "
                           "the model with {base}",
                           name);
        if (!cs_catalog_find(ours, name, &index))
            return refuse_lone(peer, name);
    }
    return CS_OK;
}

static cs_status check_source(const cs_plan *plan) {
    CS_TRY(cs_checkpoint_require_values(plan->source));
    if (cs_catalog_is_adapter(&plan->target))
        return cs_fail(CS_INVALID,
                       "%s is an adapter, and the mean of its factors is not that of the models; "
                       "name its model with {base}",
                       plan->source->contents.path);
    return CS_OK;
}

static cs_status add_peer(cs_plan *plan, cs_checkpoint *source) {
    cs_peers *peers = &plan->peers;
    cs_plan_options options = plan->options;
    options.mean = (cs_mean){0};
    options.include = (cs_strings){0};
    CS_TRY(cs_plan_create_like(&peers->plans[peers->count], source, &options, plan));
    const cs_plan *peer = peers->plans[peers->count];
    peers->stores[peers->count++] = peer->store;
    plan->access.folder &= peer->access.folder;
    plan->access.weights &= peer->access.weights;
    CS_TRY(check_source(peer));
    return cs_plan_check_model(peer, false);
}

cs_status cs_plan_mean(cs_plan *plan) {
    const cs_mean *mean = &plan->options.mean;
    cs_peers *peers = &plan->peers;
    if (mean->count == 0)
        return CS_OK;
    CS_TRY(check_options(plan));
    CS_TRY(check_source(plan));
    /* NOLINTBEGIN(bugprone-sizeof-expression): they are arrays of pointers */
    CS_TRY(CS_NEW(peers->plans, mean->count));
    CS_TRY(CS_NEW(peers->stores, mean->count));
    /* NOLINTEND(bugprone-sizeof-expression) */
    CS_TRY(CS_NEW(peers->weights, mean->count + 1));
    cs_mean_scale_weights(peers->weights, mean->weights, mean->count + 1);
    for (size_t k = 0; k < mean->count; k++)
        CS_TRY(add_peer(plan, mean->others[k]));
    CS_TRY(cs_mean_wrap(&plan->store, peers->stores, peers->weights, peers->count + 1));
    plan->input = plan->store->catalog;
    CS_TRY(pair(plan, plan, 0));
    const char *path = plan->source->contents.path;
    for (size_t k = 0; k < peers->count; k++)
        CS_TRY(cs_blame(pair(plan, peers->plans[k], k + 1), "%s and %s are not the same model",
                        path, peers->plans[k]->source->contents.path));
    cs_note(&plan->source->context, "writing the mean of %zu checkpoints", peers->count + 1);
    return CS_OK;
}

void cs_peers_free(cs_peers *peers) {
    for (size_t k = 0; k < peers->count; k++)
        cs_plan_free(peers->plans[k]);
    free((void *)peers->plans);
    free((void *)peers->stores);
    free(peers->weights);
}
