/* The table of dialects. */
#include "dialect/dialect.h"

#include "base/memory.h"

#include <string.h>

static const cs_dialect dialects[] = {
    {.format = "keras", .translate = cs_translate_keras},
    {.signs = {"embedding.word_embeddings.weight",
               "*decoder.layers.*self_attention.linear_proj.weight",
               "language_model.embedding.word_embeddings.weight"},
     .form = "Megatron's names and fused tensors",
     .remedy = "export it with Megatron Bridge"},
    {.signs = {"tok_embeddings.weight"},
     .form = "the names and row order of torchtitan, torchtune and Meta",
     .remedy = "export it with its trainer's converter to Hugging Face"},
};

const cs_dialect *cs_dialect_find(const char **sign, const cs_contents *contents) {
    *sign = NULL;
    for (const cs_dialect *dialect = dialects; dialect < dialects + CS_LENGTH(dialects);
         dialect++) {
        for (size_t i = 0; !*sign && i < CS_LENGTH(dialect->signs) && dialect->signs[i]; i++)
            *sign = cs_catalog_match(&contents->catalog, dialect->signs[i]);
        if (*sign || (dialect->format && strcmp(dialect->format, contents->format) == 0))
            return dialect;
    }
    return NULL;
}

cs_status cs_dialect_translate(cs_contents *contents, const cs_model *model) {
    const char *sign;
    const cs_dialect *dialect = cs_dialect_find(&sign, contents);
    if (!dialect || !dialect->translate)
        return CS_OK;
    cs_view *view;
    CS_TRY(cs_view_begin(&view, &contents->store, &contents->catalog));
    CS_TRY(cs_blame(dialect->translate(view, model), "%s", contents->path));
    return cs_blame(cs_view_end(view), "%s", contents->path);
}
