#include "models/families/families.h"

#include "base/memory.h"
#include "models/families/blocks.h"

#include <string.h>

static const cs_family *const lists[] = {
    cs_early_families,  cs_dense_families,  cs_gemma_families,      cs_moe_families,
    cs_latent_families, cs_hybrid_families, cs_multimodal_families,
};

const cs_family *cs_family_find(const char *model_type) {
    for (size_t i = 0; model_type && i < CS_LENGTH(lists); i++)
        for (const cs_family *family = lists[i]; family->model_type; family++)
            if (strcmp(model_type, family->model_type) == 0)
                return family;
    return NULL;
}
