/* transformers' TensorFlow models, as tf_model.h5 has them. A weight is named by its top layer, its
 * model's scope, and then its modules:
 *
 *     bert/tf_bert_model/bert/encoder/layer_._0/output/dense/kernel:0 */
#include "dialect/dialect.h"

#include "base/memory.h"

#include <string.h>

static const char *after_first(const char *path) {
    const char *slash = strchr(path, '/');
    return slash ? slash + 1 : path;
}

/* "mlm___cls" is a layer that PyTorch calls "cls", and "layer_._0" is "layer.0". */
static void add_module(cs_text *name, const char *begin, const char *end) {
    for (const char *mark; (mark = memmem(begin, (size_t)(end - begin), "___", 3));)
        begin = mark + 3;
    for (const char *mark; (mark = memmem(begin, (size_t)(end - begin), "_._", 3));
         begin = mark + 3)
        cs_text_printf(name, "%.*s.", (int)(mark - begin), begin);
    if (begin < end)
        cs_text_printf(name, "%.*s.", (int)(end - begin), begin);
}

static cs_label torch_name(cs_label variable) {
    static const char *const names[][2] = {
        {"kernel", "weight"}, {"embeddings", "weight"},        {"gamma", "weight"},
        {"beta", "bias"},     {"moving_mean", "running_mean"}, {"moving_variance", "running_var"}};
    for (size_t i = 0; i < CS_LENGTH(names); i++)
        if (strcmp(variable.text, names[i][0]) == 0)
            return cs_label_printf("%s", names[i][1]);
    return variable;
}

static cs_status translate(cs_view *view, size_t index) {
    const cs_tensor *weight = &cs_view_source(view)->tensors[index];
    const char *rest = after_first(after_first(weight->name));
    CS_SCOPED(cs_text) name = {0};
    for (const char *slash; (slash = strchr(rest, '/')); rest = slash + 1)
        add_module(&name, rest, slash);
    cs_label variable = cs_label_printf("%.*s", (int)strcspn(rest, ":"), rest);
    cs_text_add(&name, torch_name(variable).text);
    CS_TRY(cs_text_status(&name));
    if (strcmp(name.data, "__metadata__") == 0)
        return cs_fail(CS_UNSUPPORTED, "/%s: safetensors reserves this name", weight->name);

    /* GPT-2's matrices are called "weight" and are as PyTorch has them, but its biases are rows. */
    cs_shape stored = weight->shape;
    if (strcmp(variable.text, "bias") == 0 && stored.ndim == 2 && stored.dims[0] == 1)
        stored = (cs_shape){1, {stored.dims[1]}};
    cs_link link = cs_link_of(cs_region_of(0, &stored), cs_region_of(index, &stored));
    /* A kernel goes from [window..., in, out] to [out, in, window...]. */
    for (int d = 0; strcmp(variable.text, "kernel") == 0 && d < stored.ndim; d++) {
        link.order[d] = d < 2 ? stored.ndim - 1 - d : d - 2;
        link.to.shape.dims[d] = link.to.box.size[d] = stored.dims[link.order[d]];
    }
    CS_TRY(cs_view_add(&link.to.tensor, view, name.data, &link.to.shape));
    return cs_view_link(view, &link);
}

cs_status cs_translate_keras(cs_view *view, const cs_model *model) {
    (void)model;
    const cs_catalog *weights = cs_view_source(view);
    CS_SCOPED(cs_names) seen = {0}; /* a variable that layers share is saved under each of them */
    for (size_t i = 0; i < weights->count; i++) {
        const char *variable = after_first(weights->tensors[i].name);
        if (cs_sorted_names_contain(&seen, variable))
            cs_view_drop(view, i);
        else
            CS_TRY(translate(view, i));
        CS_TRY(cs_sorted_names_insert(&seen, variable));
    }
    return CS_OK;
}
