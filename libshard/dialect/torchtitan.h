/* The dialect of Meta's Llama, which Mistral and torchtitan took over. */
#ifndef CS_DIALECT_TORCHTITAN_H
#define CS_DIALECT_TORCHTITAN_H

#include "dialect/table.h"
#include "formats.h"

#include <string.h>

extern const char *const cs_titan_families[];

/* torchtitan balances the load of any family's experts with a bias, which matches this glob. Only
 * DeepSeek has such a bias on the Hub. */
#define CS_TITAN_BALANCER "layers.*.expert_bias*"

static inline bool cs_titan_is_deepseek(const cs_model *model) {
    return strcmp(model->family->model_type, "deepseek_v3") == 0;
}

/* ---- The tables (torchtitan_rows.c) ---- */

/* The first has the names of every release, and Meta's and Mistral's. */
extern const cs_row *const cs_titan_any[], *const cs_titan_0_2[], *const cs_titan_0_4[],
                                                                      *const cs_titan_0_4_latent[];

/* ---- Reading (torchtitan.c) ---- */

cs_status cs_titan_prepare(cs_contents *contents, const cs_model *model, const cs_context *context);
cs_status cs_titan_translate(cs_view *view, const cs_model *model);
/* Refuses a config of one of those families that the tables do not hold for. */
cs_status cs_titan_check_model(const cs_model *model);

#endif
