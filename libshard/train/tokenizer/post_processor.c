#include "train/tokenizer/sources.h"

static cs_status append_id(cs_tokens *tokens, const cJSON *item) {
    int32_t id;
    CS_TRY(cs_token_id(&id, item));
    return cs_tokens_append(tokens, &id, 1);
}

static cs_status append_special(cs_tokens *tokens, const cJSON *template, const cJSON *part) {
    const char *name;
    const cJSON *ids;
    CS_TRY(cs_field_string(&name, cs_field(part, "SpecialToken"), "id"));
    const cJSON *special = cs_field(cs_field(template, "special_tokens"), name);
    if (!special)
        return cs_fail(CS_DAMAGED, "the template's \"%.80s\" is not among its tokens", name);
    CS_TRY(cs_field_list(&ids, special, "ids"));
    for (const cJSON *id = ids->child; id; id = id->next)
        CS_TRY(append_id(tokens, id));
    return CS_OK;
}

static cs_status read_template(cs_tokenizer *tokenizer, const cJSON *template) {
    const cJSON *parts;
    CS_TRY(cs_field_list(&parts, template, "single"));
    size_t texts = 0;
    for (const cJSON *part = parts->child; part; part = part->next) {
        if (cs_field(part, "Sequence"))
            texts++;
        else
            CS_TRY(append_special(texts ? &tokenizer->after : &tokenizer->before, template, part));
    }
    return texts == 1 ? CS_OK : cs_not_implemented("a template with the text %zu times", texts);
}

/* Each is a token and its id. */
static cs_status read_cls_and_sep(cs_tokenizer *tokenizer, const cJSON *item) {
    const cJSON *first, *last;
    CS_TRY(cs_field_list(&first, item, "cls"));
    CS_TRY(cs_field_list(&last, item, "sep"));
    CS_TRY(append_id(&tokenizer->before, cJSON_GetArrayItem(first, 1)));
    return append_id(&tokenizer->after, cJSON_GetArrayItem(last, 1));
}

cs_status cs_post_processor_read(cs_tokenizer *tokenizer, const cJSON *item) {
    const char *type;
    CS_TRY(cs_field_string(&type, item, "type"));
    if (strcmp(type, "ByteLevel") == 0) /* it changes only offsets */
        return CS_OK;
    if (strcmp(type, "Sequence") == 0) {
        const cJSON *list;
        CS_TRY(cs_field_list(&list, item, "processors"));
        for (const cJSON *member = list->child; member; member = member->next)
            CS_TRY(cs_post_processor_read(tokenizer, member));
        return CS_OK;
    }
    if (tokenizer->before.count + tokenizer->after.count > 0)
        return cs_not_implemented("%s after another step that adds tokens", type);
    if (strcmp(type, "TemplateProcessing") == 0)
        return read_template(tokenizer, item);
    if (strcmp(type, "RobertaProcessing") == 0 || strcmp(type, "BertProcessing") == 0)
        return read_cls_and_sep(tokenizer, item);
    return cs_not_implemented("%s", type);
}
