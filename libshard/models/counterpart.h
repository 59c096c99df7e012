/* What a tensor is in another form of its model.
 *
 * There is no table for this. Rules that come from one node of the family's tree are one tensor
 * under two names. Where a form lacks the node, the slots tell which tensors are the parts of
 * which: GATE and UP of each expert make the stack GATE_UP, and QUERY, KEY and VALUE make QKV. */
#ifndef CS_MODELS_COUNTERPART_H
#define CS_MODELS_COUNTERPART_H

#include "models/model.h"
#include "tensor/view.h"

/* Both are of one family, or have its language model in common. */
typedef struct {
    const cs_model *from, *to;
    cs_label prefix; /* that the tensors have, as cs_inventory_prefix finds it for `from` */
} cs_forms;

typedef struct {
    enum {
        CS_UNCHANGED, /* and then it has no `name` */
        CS_RENAMED,
        CS_TRANSPOSED, /* each matrix of a stack */
        CS_JOINED,     /* it is a part of `name` */
        CS_DIVIDED,    /* into the parts that cs_for_each_part lists */
        CS_ENCODED,    /* it is a quantizer's, for a weight that does more than change its name */
    } kind;
    cs_label name;
    cs_shape shape; /* of the whole, for the two kinds that have parts */
} cs_counterpart;

/* A tensor without a rule follows the module that it is in. */
cs_counterpart cs_counterpart_of(const cs_forms *forms, const char *name);

typedef cs_status cs_part_fn(void *user, const char *name, const cs_shape *shape,
                             cs_part_place place);
/* Visits, in the form `to`, the parts of a tensor that is CS_DIVIDED. */
cs_status cs_for_each_part(const cs_forms *forms, const char *whole, cs_part_fn *visit, void *user);

#endif
