/* Gathers the added tokens from all files, in the order and with the precedence of transformers.
 * Like `tokenizers`, it numbers those that are not in the vocabulary itself, in that order. */
#include "train/tokenizer/pipeline.h"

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
    const cs_tokenizer_files *files;
    entry *entries;
    size_t count;
    cs_string_map indices; /* of the entries, by name */
    int32_t next_id;
    cs_text buffers[CS_MAX_STEPS];
    cs_matcher *matcher;
} token_list;

static void token_list_free(token_list *all) {
    free(all->entries);
    cs_string_map_free(&all->indices);
    for (size_t i = 0; i < CS_MAX_STEPS; i++)
        cs_text_free(&all->buffers[i]);
    cs_matcher_free(all->matcher);
}

typedef struct {
    int64_t id;
    const cJSON *item;
} numbered;

static entry *find_entry(const token_list *all, const char *name) {
    int32_t index = name ? cs_string_map_get(&all->indices, (cs_str){name, strlen(name)}) : -1;
    return index >= 0 ? &all->entries[index] : NULL;
}

static cs_status add_entry(token_list *all, entry added, bool overrides) {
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
    int32_t id = cs_string_map_get(&all->tokenizer->bpe.vocabulary, cs_str_of(&all->buffers[0]));
    added.token.id = id >= 0 ? id : all->next_id;
    all->next_id = CS_MAX(all->next_id, added.token.id + 1);
    CS_TRY(CS_GROW(all->entries, all->count));
    all->entries[all->count] = added;
    return cs_string_map_put(&all->indices, name, (int32_t)all->count++);
}

/* A token is given as a string, or as an object with its options. */
static const char *name_of(const cJSON *item) {
    return cs_json_string(cJSON_IsObject(item) ? cs_field(item, "content") : item);
}

static cs_status add_item(token_list *all, const cJSON *item, bool special, bool overrides) {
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

static cs_status add_described(token_list *all) {
    const cJSON *description = all->files->description.json, *list;
    if (!cs_field(description, "added_tokens"))
        return CS_OK;
    CS_TRY(cs_field_list(&list, description, "added_tokens"));
    for (const cJSON *item = list->child; item; item = item->next)
        CS_TRY(add_item(all, item, false, true));
    return CS_OK;
}

static const cJSON *decoder_of(const cs_tokenizer_files *files) {
    return cs_field(files->settings.json, "added_tokens_decoder");
}

/* special_tokens_map.json comes first, unless tokenizer_config.json lists the added tokens. */
static const cs_tokenizer_file *source_of(const cs_tokenizer_files *files, const char *key) {
    const cs_tokenizer_file *first = decoder_of(files) ? &files->settings : &files->special_map;
    const cs_tokenizer_file *second = decoder_of(files) ? &files->special_map : &files->settings;
    return cs_json_get(first->json, key) ? first : second;
}

static const cJSON *setting(const cs_tokenizer_files *files, const char *key) {
    return cs_field(source_of(files, key)->json, key);
}

/* GPT-2's tokenizer class fills its first three roles unless the files do. */
static const char *name_in_role(const cs_tokenizer_files *files, const char *role) {
    const cJSON *item = cs_json_get(source_of(files, role)->json, role);
    bool has_default = strstr("bos_token eos_token unk_token", role) && !files->description.json;
    return !item && has_default ? DEFAULT_TOKEN : name_of(item);
}

static bool is_special(const cs_tokenizer_files *files, const char *name) {
    for (size_t i = 0; i < CS_LENGTH(roles); i++) {
        const char *special = name_in_role(files, roles[i]);
        if (special && strcmp(name, special) == 0)
            return true;
    }
    for (size_t i = 0; i < CS_LENGTH(role_lists); i++) {
        const cJSON *list = setting(files, role_lists[i]);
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
static cs_status add_numbered(token_list *all, const cJSON *object, bool keyed_by_id) {
    if (!cJSON_IsObject(object))
        return cs_fail(CS_DAMAGED, "the added tokens are not an object");
    CS_SCOPED(cs_text) memory = {0};
    CS_TRY(cs_text_allocate(&memory, (size_t)cJSON_GetArraySize(object) * sizeof(numbered)));
    numbered *sorted = (numbered *)memory.data;
    size_t count = 0;
    for (const cJSON *item = object->child; item; item = item->next) {
        sorted[count].item = item;
        CS_TRY(read_id(&sorted[count++].id, item, keyed_by_id));
    }
    qsort(sorted, count, sizeof *sorted, compare_ids);
    for (size_t i = 0; i < count; i++) {
        const char *name = sorted[i].item->string;
        CS_TRY(keyed_by_id
                   ? add_item(all, sorted[i].item, false, true)
                   : add_entry(all, (entry){name, {0}, !is_special(all->files, name)}, false));
    }
    return CS_OK;
}

static cs_status add_role(token_list *all, const char *role) {
    const cJSON *item = setting(all->files, role);
    const char *name = name_in_role(all->files, role);
    if (item)
        return add_item(all, item, true, false);
    return name ? add_entry(all, (entry){.name = name}, false) : CS_OK;
}

static cs_status add_role_list(token_list *all, const char *key) {
    const cJSON *list = setting(all->files, key);
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next)
        CS_TRY(add_item(all, item, true, false));
    return CS_OK;
}

static cs_status gather(token_list *all) {
    const cs_tokenizer_files *files = all->files;
    CS_TRY(cs_blame(add_described(all), "%s", files->description.path.text));
    if (decoder_of(files))
        CS_TRY(
            cs_blame(add_numbered(all, decoder_of(files), true), "%s", files->settings.path.text));
    else if (files->added.json)
        CS_TRY(cs_blame(add_numbered(all, files->added.json, false), "%s", files->added.path.text));
    for (size_t i = 0; i < CS_LENGTH(roles); i++)
        CS_TRY(cs_blame(add_role(all, roles[i]), "%s: %s", source_of(files, roles[i])->path.text,
                        roles[i]));
    for (size_t i = 0; i < CS_LENGTH(role_lists); i++)
        CS_TRY(cs_blame(add_role_list(all, role_lists[i]), "%s",
                        source_of(files, role_lists[i])->path.text));
    return CS_OK;
}

/* A token that matches normalized text is itself normalized. */
static cs_status install(token_list *all, const entry *added) {
    cs_step *steps = all->tokenizer->steps;
    size_t step = added->normalized ? all->tokenizer->normalized_step : 0;
    CS_TRY(cs_token_text(&all->buffers[0], added->name));
    cs_segment segment = {cs_str_of(&all->buffers[0]), CS_AT_START};
    for (size_t i = 1; i < step && segment.text.length > 0; i++)
        CS_TRY(cs_rewrite(&segment, &all->buffers[i], all->matcher, &steps[i],
                          all->buffers[0].length));
    return cs_added_insert(&steps[step].added, segment.text, added->token);
}

static int32_t id_in_role(const token_list *all, const char *role) {
    const entry *found = find_entry(all, name_in_role(all->files, role));
    return found ? found->token.id : -1;
}

static cs_status choose_end(const token_list *all) {
    const cs_tokenizer_file *model = &all->files->model;
    const cJSON *id = cs_field(model->json, "eos_token_id");
    if (id && cJSON_IsArray(id))
        id = id->child;
    all->tokenizer->end = id_in_role(all, "eos_token");
    if (!id || setting(all->files, "eos_token"))
        return CS_OK;
    return cs_blame(cs_token_id(&all->tokenizer->end, id), "%s: eos_token_id", model->path.text);
}

static cs_status add_if_asked(cs_tokens *tokens, const token_list *all, const char *key,
                              const char *role) {
    bool asked;
    CS_TRY(cs_blame(cs_field_flag(&asked, all->files->settings.json, key, false), "%s",
                    all->files->settings.path.text));
    int32_t id = id_in_role(all, role);
    return asked && id >= 0 ? cs_tokens_append(tokens, &id, 1) : CS_OK;
}

cs_status cs_specials_read(cs_tokenizer *tokenizer, const cs_tokenizer_files *files) {
    CS_SCOPED(token_list)
    all = {.tokenizer = tokenizer,
           .files = files,
           .next_id = (int32_t)tokenizer->bpe.vocabulary.count};
    CS_TRY(gather(&all));
    CS_TRY(cs_matcher_create(&all.matcher));
    for (size_t i = 0; i < all.count; i++)
        CS_TRY(cs_blame(install(&all, &all.entries[i]), "%s", files->description.path.text));
    CS_TRY(choose_end(&all));
    if (files->description.json)
        return CS_OK;
    CS_TRY(add_if_asked(&tokenizer->before, &all, "add_bos_token", "bos_token"));
    return add_if_asked(&tokenizer->after, &all, "add_eos_token", "eos_token");
}
