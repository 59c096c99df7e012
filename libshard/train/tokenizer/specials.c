/* Gathers the added tokens from all files, in the order and with the precedence of transformers.
 * Like `tokenizers`, it numbers those that are not in the vocabulary itself, in that order. */
#include "train/tokenizer/sources.h"

#include "base/memory.h"

#define DEFAULT_TOKEN "<|endoftext|>"
enum { MAX_TOKEN_BYTES = 4096 };

static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                    "pad_token", "cls_token", "mask_token"};
static const char *const role_lists[] = {"additional_special_tokens", "extra_special_tokens"};

typedef struct {
    const char *name; /* as the JSON has it */
    cs_added_token token;
    bool normalized;
} entry;

typedef struct {
    cs_tokenizer *tokenizer;
    const cs_sources *sources;
    entry *entries;
    size_t count;
    cs_lexicon indices; /* of the entries, by name */
    int32_t next_id;
    cs_text buffers[CS_MAX_STEPS];
} gathering;

typedef struct {
    int64_t id;
    const cJSON *item;
} numbered;

static entry *find_entry(const gathering *all, const char *name) {
    int32_t index = name ? cs_lexicon_get(&all->indices, (cs_str){name, strlen(name)}) : -1;
    return index >= 0 ? &all->entries[index] : NULL;
}

static cs_status add_entry(gathering *all, entry added, bool overrides) {
    cs_str name = {added.name, strlen(added.name)};
    entry *known = find_entry(all, added.name);
    if (known && overrides) {
        added.token.id = known->token.id;
        *known = added;
    }
    if (known || name.length == 0)
        return CS_OK;
    if (name.length > MAX_TOKEN_BYTES)
        return cs_not_implemented("an added token of %zu bytes", name.length);
    CS_TRY(cs_token_text(&all->buffers[0], added.name));
    int32_t id = cs_lexicon_get(&all->tokenizer->bpe.vocabulary, cs_str_of(&all->buffers[0]));
    added.token.id = id >= 0 ? id : all->next_id;
    all->next_id = CS_MAX(all->next_id, added.token.id + 1);
    CS_TRY(CS_GROW(all->entries, all->count));
    all->entries[all->count] = added;
    return cs_lexicon_put(&all->indices, name, (int32_t)all->count++);
}

/* A token is given as a string, or as an object with its options. */
static const char *name_of(const cJSON *item) {
    return cs_json_string(cJSON_IsObject(item) ? cs_field(item, "content") : item);
}

static cs_status add_item(gathering *all, const cJSON *item, bool special, bool overrides) {
    entry added = {.name = name_of(item)};
    if (!added.name)
        return cs_fail(CS_DAMAGED, "an added or special token has no content");
    CS_TRY(cs_field_flag(&special, item, "special", special));
    CS_TRY(cs_field_flag(&added.normalized, item, "normalized", !special));
    CS_TRY(cs_field_flag(&added.token.left_strip, item, "lstrip", false));
    CS_TRY(cs_field_flag(&added.token.right_strip, item, "rstrip", false));
    CS_TRY(cs_field_flag(&added.token.single_word, item, "single_word", false));
    return add_entry(all, added, overrides);
}

static cs_status add_described(gathering *all) {
    const cJSON *description = all->sources->description.json, *list;
    if (!cs_field(description, "added_tokens"))
        return CS_OK;
    CS_TRY(cs_field_list(&list, description, "added_tokens"));
    for (const cJSON *item = list->child; item; item = item->next)
        CS_TRY(add_item(all, item, false, true));
    return CS_OK;
}

static const cJSON *decoder_of(const cs_sources *sources) {
    return cs_field(sources->settings.json, "added_tokens_decoder");
}

/* special_tokens_map.json comes first, unless tokenizer_config.json lists the added tokens. */
static const cs_source *source_of(const cs_sources *sources, const char *key) {
    const cs_source *first = decoder_of(sources) ? &sources->settings : &sources->special_map;
    const cs_source *second = decoder_of(sources) ? &sources->special_map : &sources->settings;
    return cs_json_get(first->json, key) ? first : second;
}

static const cJSON *setting(const cs_sources *sources, const char *key) {
    return cs_field(source_of(sources, key)->json, key);
}

/* GPT-2's tokenizer class fills its first three roles unless the files do. */
static const char *name_in_role(const cs_sources *sources, const char *role) {
    const cJSON *item = cs_json_get(source_of(sources, role)->json, role);
    bool has_default = strstr("bos_token eos_token unk_token", role) && !sources->description.json;
    return !item && has_default ? DEFAULT_TOKEN : name_of(item);
}

static bool is_special(const cs_sources *sources, const char *name) {
    for (size_t i = 0; i < CS_LENGTH(roles); i++) {
        const char *special = name_in_role(sources, roles[i]);
        if (special && strcmp(name, special) == 0)
            return true;
    }
    for (size_t i = 0; i < CS_LENGTH(role_lists); i++) {
        const cJSON *list = setting(sources, role_lists[i]);
        for (const cJSON *item = list ? list->child : NULL; item; item = item->next)
            if (name_of(item) && strcmp(name, name_of(item)) == 0)
                return true;
    }
    return false;
}

static int compare_ids(const void *a, const void *b) {
    int64_t first = ((const numbered *)a)->id, second = ((const numbered *)b)->id;
    return (first > second) - (first < second);
}

static cs_status read_id(int64_t *id, const cJSON *item, bool keyed_by_id) {
    char *end = item->string;
    if (keyed_by_id)
        *id = strtoll(item->string, &end, 10);
    if (keyed_by_id ? end == item->string || *end : !cs_json_count(item, id))
        return cs_fail(CS_DAMAGED, "the added token \"%.80s\" has no valid id", item->string);
    return CS_OK;
}

/* "added_tokens_decoder" goes from ids to tokens, and added_tokens.json from names to ids. */
static cs_status add_numbered(gathering *all, const cJSON *object, bool keyed_by_id) {
    if (!cJSON_IsObject(object))
        return cs_fail(CS_DAMAGED, "the added tokens are not an object");
    numbered *sorted;
    size_t count = 0;
    CS_TRY(CS_NEW(sorted, cJSON_GetArraySize(object)));
    cs_status status = CS_OK;
    for (const cJSON *item = object->child; item && status == CS_OK; item = item->next) {
        sorted[count].item = item;
        status = read_id(&sorted[count++].id, item, keyed_by_id);
    }
    qsort(sorted, count, sizeof *sorted, compare_ids);
    for (size_t i = 0; i < count && status == CS_OK; i++) {
        const char *name = sorted[i].item->string;
        status = keyed_by_id
                     ? add_item(all, sorted[i].item, false, true)
                     : add_entry(all, (entry){name, {0}, !is_special(all->sources, name)}, false);
    }
    free(sorted);
    return status;
}

static cs_status add_role(gathering *all, const char *role) {
    const cJSON *item = setting(all->sources, role);
    const char *name = name_in_role(all->sources, role);
    if (item)
        return add_item(all, item, true, false);
    return name ? add_entry(all, (entry){.name = name}, false) : CS_OK;
}

static cs_status add_role_list(gathering *all, const char *key) {
    const cJSON *list = setting(all->sources, key);
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next)
        CS_TRY(add_item(all, item, true, false));
    return CS_OK;
}

static cs_status gather(gathering *all) {
    const cs_sources *sources = all->sources;
    cs_status status = add_described(all);
    CS_TRY(cs_blame(status, "%s", sources->description.path.text));
    if (decoder_of(sources)) {
        status = add_numbered(all, decoder_of(sources), true);
        CS_TRY(cs_blame(status, "%s", sources->settings.path.text));
    } else if (sources->added.json) {
        status = add_numbered(all, sources->added.json, false);
        CS_TRY(cs_blame(status, "%s", sources->added.path.text));
    }
    for (size_t i = 0; i < CS_LENGTH(roles); i++) {
        status = add_role(all, roles[i]);
        CS_TRY(cs_blame(status, "%s: %s", source_of(sources, roles[i])->path.text, roles[i]));
    }
    for (size_t i = 0; i < CS_LENGTH(role_lists); i++) {
        status = add_role_list(all, role_lists[i]);
        CS_TRY(cs_blame(status, "%s", source_of(sources, role_lists[i])->path.text));
    }
    return CS_OK;
}

/* A token that matches normalized text is itself normalized. */
static cs_status install(gathering *all, cs_matcher *matcher, const entry *added) {
    cs_step *steps = all->tokenizer->steps;
    size_t home = added->normalized ? all->tokenizer->normalized_step : 0;
    CS_TRY(cs_token_text(&all->buffers[0], added->name));
    cs_segment segment = {cs_str_of(&all->buffers[0]), CS_AT_START};
    for (size_t i = 1; i < home && segment.text.length > 0; i++)
        CS_TRY(cs_rewrite(&segment, &all->buffers[i], matcher, &steps[i], all->buffers[0].length));
    return cs_added_insert(&steps[home].added, segment.text, added->token);
}

static cs_status install_all(gathering *all) {
    cs_matcher *matcher;
    CS_TRY(cs_matcher_create(&matcher));
    cs_status status = CS_OK;
    for (size_t i = 0; i < all->count && status == CS_OK; i++)
        status = install(all, matcher, &all->entries[i]);
    cs_matcher_free(matcher);
    return cs_blame(status, "%s", all->sources->description.path.text);
}

static int32_t id_in_role(const gathering *all, const char *role) {
    const entry *found = find_entry(all, name_in_role(all->sources, role));
    return found ? found->token.id : -1;
}

static cs_status choose_end(const gathering *all) {
    const cs_source *model = &all->sources->model;
    const cJSON *id = cs_field(model->json, "eos_token_id");
    if (id && cJSON_IsArray(id))
        id = id->child;
    all->tokenizer->end = id_in_role(all, "eos_token");
    if (!id || setting(all->sources, "eos_token"))
        return CS_OK;
    cs_status status = cs_token_id(&all->tokenizer->end, id);
    return cs_blame(status, "%s: eos_token_id", model->path.text);
}

static cs_status add_if_asked(cs_tokens *tokens, const gathering *all, const char *key,
                              const char *role) {
    bool asked;
    cs_status status = cs_field_flag(&asked, all->sources->settings.json, key, false);
    CS_TRY(cs_blame(status, "%s", all->sources->settings.path.text));
    int32_t id = id_in_role(all, role);
    return asked && id >= 0 ? cs_tokens_append(tokens, &id, 1) : CS_OK;
}

static cs_status read_all(gathering *all) {
    CS_TRY(gather(all));
    CS_TRY(install_all(all));
    CS_TRY(choose_end(all));
    if (all->sources->description.json)
        return CS_OK;
    CS_TRY(add_if_asked(&all->tokenizer->before, all, "add_bos_token", "bos_token"));
    return add_if_asked(&all->tokenizer->after, all, "add_eos_token", "eos_token");
}

cs_status cs_specials_read(cs_tokenizer *tokenizer, const cs_sources *sources) {
    gathering all = {.tokenizer = tokenizer,
                     .sources = sources,
                     .next_id = (int32_t)tokenizer->bpe.vocabulary.count};
    cs_status status = read_all(&all);
    free(all.entries);
    cs_lexicon_free(&all.indices);
    for (size_t i = 0; i < CS_MAX_STEPS; i++)
        cs_text_free(&all.buffers[i]);
    return status;
}
