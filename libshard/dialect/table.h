/* A dialect as a table, which serves for reading and for writing. A row says where one of a
 * family's tensors lies in the dialect:
 *
 *     {"layers.#.self_attn.o_proj.weight", "layers.{layer}.attention.wo.weight"}
 *     {"layers.#.mlp.experts.#.up_proj.weight", "layers.{layer}.fc1", cs_gate_then_up}
 *
 * A number that the dialect's name lacks, as the expert's above, becomes a leading dimension of a
 * stack. The layer's comes before the expert's. Only a row with {prediction} is for the layers
 * after the config's last, which it counts from 0, if the caller has given the model rules there.
 */
#ifndef CS_DIALECT_TABLE_H
#define CS_DIALECT_TABLE_H

#include "models/model.h"
#include "tensor/view.h"

/* Where a tensor of the Hub's lies in one of the dialect's, apart from any stacking. */
typedef struct {
    cs_shape shape; /* of the dialect's tensor */
    cs_link link;   /* `to` is the Hub's side, and `from` the dialect's */
} cs_arrangement;

/* Changes an arrangement that starts as the rule's tensor, whole and as it is. The tensors that
 * share one of the dialect's must all see it in the same reshaping. The sizes need no check here,
 * since a link that does not fit is refused. */
typedef void cs_arrange_fn(cs_arrangement *self, const cs_rule *rule, const cs_model *model);

typedef struct {
    /* A rule's `node`, in the form that the model is in. If this is NULL, `name` is a glob for
     * tensors that are known not to be weights, which reading leaves out. */
    const char *node;
    const char *name;
    cs_arrange_fn *arrange; /* NULL for a tensor that is as the Hub has it */
    bool may_be_padded;     /* with more rows, which reading leaves out */
    bool goes_on;           /* it has only a part of the Hub's tensor, and the next row has more */
} cs_row;

/* A row that has only this as its name makes writing leave out the tensors for multi-token
 * prediction, which the writer then has to say. */
#define CS_PREDICTION "{prediction}"

/* A table is a list of blocks that ends in NULL, and a block ends with a NULL `name`. Of the rows
 * for one node, writing takes the first, and reading the first whose tensor is there. */
typedef const cs_row *const *cs_table;
#define CS_TABLE(...) ((const cs_row *const[]){__VA_ARGS__, NULL})

/* Both take a model that has a family, and fill a view that the caller begins and ends. They refuse
 * by name a tensor that no row maps, or that has another shape than the config's. One that is
 * merely missing is left to the check against the config. */
cs_status cs_table_read(cs_view *view, const cs_model *model, cs_table table);
/* The view's source is in the model's form. `dialect` is for messages. A head that the config ties
 * is written if the source has it as a tensor, and not if it is only a tie. */
cs_status cs_table_write(cs_view *view, const cs_model *model, cs_table table, const char *dialect);

/* ---- The usual arrangements (arrangements.c), for weights and biases alike ---- */

/* For Q, K and V: each KV head has the queries of its group, then its key, and then its value. */
cs_arrange_fn cs_qkv_by_group;
/* For the gate and the up projection: all the rows of the first, and then all of the second. */
cs_arrange_fn cs_gate_then_up;

#endif
