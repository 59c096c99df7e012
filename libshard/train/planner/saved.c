#include "train/planner/saved.h"

#include "base/memory.h"

#include <string.h>

static double heads_on_a_rank(int64_t heads, int tp) {
    int64_t own = CS_MAX(heads / tp, 1);
    return (double)own;
}

static bool is_norm(const cs_rule *rule, int ndim) {
    return cs_ends_with_any(rule->name, CS_WORDS("norm.weight", "norm.bias")) ||
           (ndim == 1 && (strstr(rule->name, "norm") || strstr(rule->name, "ln_")));
}

/* An RMS norm keeps its input in fp32 and the normalised values, and a layer norm only its input.
 * The projection that follows keeps the output, except that a head's is counted with its matrix. */
static void add_norm(cs_saved *saved, const cs_model *model, const cs_rule *rule, double width,
                     int tp) {
    bool is_query = strstr(rule->name, "q_norm"),
         is_of_heads = is_query || strstr(rule->name, "k_norm");
    if (is_of_heads && width == (double)model->head_size)
        width *= heads_on_a_rank(is_query ? model->heads : model->kv_heads, tp);
    if (cs_ends_with(rule->name, ".bias")) { /* which shows that the weight was a layer norm's */
        saved->wide -= width;
        return;
    }
    saved->wide += width;
    saved->narrow += is_of_heads ? width : 2 * width;
}

/* A projection out of a module keeps its input. One into a module has its output kept, by attention
 * or by the activation function, and a gate has that function's result kept too. */
static void add_matrix(cs_saved *saved, const cs_model *model, const cs_rule *rule,
                       const cs_shape *local, int tp) {
    bool is_transposed = rule->traits & CS_IS_STACK ? model->form & CS_TRANSPOSED_EXPERTS
                                                    : model->family->stores_inputs_first;
    int input_dim = local->ndim - (is_transposed ? 2 : 1);
    double inputs = (double)local->dims[input_dim];
    double outputs = (double)local->dims[local->ndim - (is_transposed ? 1 : 2)];
    bool is_outward = cs_split_dim(&rule->split, CS_TP) == input_dim;
    bool is_half_gate = rule->slot == CS_GATE_UP || rule->split.section_count == 2;
    double values = is_outward              ? inputs
                    : rule->slot == CS_GATE ? 2 * outputs
                    : is_half_gate          ? 1.5 * outputs
                                            : outputs;
    /* gpt-oss, whose gates and up projections alternate, also keeps both clamped and shifted. */
    if (rule->slot == CS_GATE_UP && rule->split.section_count < 2)
        values += 2 * outputs;
    /* An expert also keeps its copy of the token, and its result for the router's gradient. */
    if (rule->traits & CS_IS_EXPERT)
        saved->routed += values + (is_outward ? 2 * outputs : 0);
    else
        saved->narrow += values;
    saved->projects_keys |= rule->slot == CS_KEY || rule->slot == CS_QKV;
    if (rule->slot == CS_ATTENTION_OUT)
        saved->heads = heads_on_a_rank(model->heads, tp);
}

/* Linear attention keeps its channels around the convolution's activation function, and copies of
 * them by head. Its values are about half of them, which its gated norm keeps four times in fp32.
 */
static void add_convolution(cs_saved *saved, double channels) {
    saved->narrow += 4 * channels;
    saved->wide += 2 * channels;
}

/* The loss keeps the logarithms of the probabilities, and a soft cap keeps its tanh. */
static void add_head(cs_saved *saved, const cs_model *model, double vocab) {
    const cJSON *cap = cs_json_get(cs_model_text_config(model), "final_logit_softcapping");
    saved->logits += vocab;
    saved->narrow += cJSON_IsNumber(cap) ? vocab : 0;
}

void cs_saved_add(cs_saved *saved, const cs_model *model, const cs_rule *rule, cs_slot slot,
                  const cs_shape *local, int tp) {
    bool is_table = slot == CS_TOKENS || slot == CS_POSITIONS || strstr(rule->name, "embed_tokens");
    int ndim = local->ndim - (rule->traits & CS_IS_STACK ? 1 : 0);
    if (slot == CS_HEAD)
        add_head(saved, model, ndim == 2 ? (double)local->dims[0] : 0);
    else if (is_table || (rule->traits & CS_IN_TOWER))
        return;
    else if (is_norm(rule, ndim))
        add_norm(saved, model, rule, (double)cs_shape_count(local), tp);
    else if (ndim == 2)
        add_matrix(saved, model, rule, local, tp);
    else if (ndim == 3)
        add_convolution(saved, (double)local->dims[0]);
}

double cs_saved_bytes(const cs_saved *saved, const cs_model *model, cs_dtype precision,
                      double visits) {
    /* Latent attention joins each head's key from two projections, which makes a copy. */
    double keys = saved->projects_keys ? 0 : saved->heads * (double)model->head_size;
    return (saved->narrow + keys + visits * saved->routed) * (double)cs_dtype_bytes(precision, 1) +
           (saved->wide + saved->heads + saved->logits) * sizeof(float);
}
