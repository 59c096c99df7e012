#include "train/tokenizer/bpe.h"

#include "base/memory.h"

typedef struct {
    cs_text left, right;
} merge_parts;

static void merge_parts_free(merge_parts *parts) {
    cs_text_free(&parts->left);
    cs_text_free(&parts->right);
}

/* `seen` holds the ids so far. Two tokens with one id would merge in each other's place. */
static cs_status read_token(cs_bpe *bpe, cs_pair_map *seen, cs_text *text, const cJSON *entry) {
    int32_t id;
    CS_TRY(cs_token_id(&id, entry));
    if (cs_pair_map_get(seen, id, 0) >= 0)
        return cs_fail(CS_DAMAGED, "another token also has the id %d", id);
    CS_TRY(cs_pair_map_put(seen, id, 0, 0));
    CS_TRY(cs_token_text(text, entry->string));
    return cs_string_map_put(&bpe->vocabulary, cs_str_of(text), id);
}

cs_status cs_bpe_read_vocabulary(cs_bpe *bpe, const cJSON *vocabulary) {
    if (!cJSON_IsObject(vocabulary) || !vocabulary->child)
        return cs_fail(CS_DAMAGED, "the vocabulary is missing or empty");
    bpe->unknown = CS_NO_UNKNOWN;
    for (size_t byte = 0; byte < CS_LENGTH(bpe->byte_ids); byte++)
        bpe->byte_ids[byte] = -1;
    CS_SCOPED(cs_pair_map) seen = {0};
    CS_SCOPED(cs_text) text = {0};
    for (const cJSON *entry = vocabulary->child; entry; entry = entry->next)
        CS_TRY(
            cs_blame(read_token(bpe, &seen, &text, entry), "the token \"%.80s\"", entry->string));
    return CS_OK;
}

static cs_status find_token(int32_t *id, const cs_bpe *bpe, const cs_text *token) {
    CS_TRY(cs_text_status(token));
    *id = token->length > 0 ? cs_string_map_get(&bpe->vocabulary, cs_str_of(token)) : -1;
    if (*id < 0)
        return cs_fail(CS_DAMAGED, "\"%.80s\" is not in the vocabulary", token->data);
    return CS_OK;
}

static cs_status add_merge(cs_bpe *bpe, merge_parts *parts) {
    int32_t left, right, merged;
    CS_TRY(find_token(&left, bpe, &parts->left));
    CS_TRY(find_token(&right, bpe, &parts->right));
    if (cs_starts_with(parts->left.data, "<0x") || cs_starts_with(parts->right.data, "<0x"))
        bpe->bytes_stand_alone = false;
    cs_char last = cs_char_at(cs_previous_char(parts->left.data + parts->left.length));
    CS_TRY(cs_pair_map_put(&bpe->bigrams, last, cs_char_at(parts->right.data), 0));
    cs_text_append(&parts->left, parts->right.data, parts->right.length);
    CS_TRY(find_token(&merged, bpe, &parts->left));
    CS_TRY(CS_GROW(bpe->merged, bpe->merge_count));
    bpe->merged[bpe->merge_count] = merged;
    return cs_pair_map_put(&bpe->ranks, left, right, (int32_t)bpe->merge_count++);
}

static cs_status read_merge_line(cs_bpe *bpe, merge_parts *parts, const char *line) {
    if (cs_starts_with(line, "#version"))
        return CS_OK;
    const char *space = strchr(line, ' ');
    if (!space || strchr(space + 1, ' '))
        return cs_fail(CS_DAMAGED, "expected two tokens with a space between them");
    CS_TRY(cs_token_text(&parts->left, line));
    CS_TRY(cs_token_text(&parts->right, space + 1));
    parts->left.length -= parts->right.length + 1;
    parts->left.data[parts->left.length] = '\0';
    return add_merge(bpe, parts);
}

static cs_status read_merge(cs_bpe *bpe, merge_parts *parts, const cJSON *merge) {
    if (cJSON_IsString(merge))
        return read_merge_line(bpe, parts, merge->valuestring);
    if (!cJSON_IsArray(merge) || cJSON_GetArraySize(merge) != 2 || !cJSON_IsString(merge->child) ||
        !cJSON_IsString(merge->child->next))
        return cs_fail(CS_DAMAGED, "expected two tokens");
    CS_TRY(cs_token_text(&parts->left, merge->child->valuestring));
    CS_TRY(cs_token_text(&parts->right, merge->child->next->valuestring));
    return add_merge(bpe, parts);
}

/* The tokenizers that have a merges.txt spell a space and a tab with other characters. */
static const char *trim_end(char *line) {
    for (size_t length = strlen(line); length > 0 && strchr(" \t", line[length - 1]); length--)
        line[length - 1] = '\0';
    return line;
}

cs_status cs_bpe_read_merge_lines(cs_bpe *bpe, cs_text *lines) {
    if (lines->length == 0)
        return cs_fail(CS_DAMAGED, "it is empty");
    if (memchr(lines->data, '\0', lines->length) || strstr(lines->data, CS_JSON_NUL))
        return cs_fail(CS_DAMAGED, "it holds a NUL character");
    CS_SCOPED(merge_parts) parts = {0};
    char *rest = lines->data;
    for (size_t number = 1; rest && *rest; number++) {
        const char *line = trim_end(strsep(&rest, "\n"));
        if (*line)
            CS_TRY(cs_blame(read_merge_line(bpe, &parts, line), "line %zu", number));
    }
    return CS_OK;
}

static cs_status check_supported(const cJSON *model) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!cJSON_IsObject(model))
        return cs_fail(CS_DAMAGED, "it is missing or not an object");
    const char *type = cs_json_string(cs_field(model, "type"));
    if (!type) /* old files leave it to the fields */
        type = cJSON_IsArray(cs_field(model, "vocab"))       ? "Unigram"
               : cs_field(model, "max_input_chars_per_word") ? "WordPiece"
                                                             : "BPE";
    if (strcmp(type, "BPE") != 0)
        return cs_not_implemented("a %s tokenizer", type);
    const cJSON *dropout = cs_field(model, "dropout");
    if (dropout && !(cJSON_IsNumber(dropout) && dropout->valuedouble == 0))
        return cs_not_implemented("BPE dropout");
    for (size_t i = 0; i < CS_LENGTH(affixes); i++)
        if (cs_field(model, affixes[i]) && !cs_field_is(model, affixes[i], ""))
            return cs_not_implemented("BPE with \"%s\"", affixes[i]);
    return CS_OK;
}

static void find_byte_tokens(cs_bpe *bpe) {
    bpe->bytes_stand_alone = true;
    for (unsigned byte = 0; byte < CS_LENGTH(bpe->byte_ids); byte++) {
        cs_label name = cs_label_printf("<0x%02X>", byte);
        bpe->byte_ids[byte] =
            cs_string_map_get(&bpe->vocabulary, (cs_str){name.text, strlen(name.text)});
        bpe->bytes_stand_alone &= bpe->byte_ids[byte] >= 0;
    }
}

static cs_status read_unknown(cs_bpe *bpe, const cJSON *model) {
    const char *name;
    CS_TRY(cs_field_string(&name, model, "unk_token"));
    CS_SCOPED(cs_text) text = {0};
    CS_TRY(cs_token_text(&text, name));
    int32_t id = cs_string_map_get(&bpe->vocabulary, cs_str_of(&text));
    bpe->unknown = id >= 0 ? id : CS_UNKNOWN_NOT_IN_VOCABULARY;
    return CS_OK;
}

cs_status cs_bpe_read(cs_bpe *bpe, const cJSON *model) {
    bool byte_fallback;
    const cJSON *merges;
    CS_TRY(check_supported(model));
    CS_TRY(cs_field_flag(&byte_fallback, model, "byte_fallback", false));
    CS_TRY(cs_field_flag(&bpe->fuse_unknown, model, "fuse_unk", false));
    CS_TRY(cs_field_flag(&bpe->ignore_merges, model, "ignore_merges", false));
    CS_TRY(cs_field_list(&merges, model, "merges"));
    CS_TRY(cs_bpe_read_vocabulary(bpe, cs_field(model, "vocab")));
    if (byte_fallback)
        find_byte_tokens(bpe);
    if (cs_field(model, "unk_token"))
        CS_TRY(read_unknown(bpe, model));
    CS_SCOPED(merge_parts) parts = {0};
    size_t number = 1;
    for (const cJSON *merge = merges->child; merge; merge = merge->next, number++)
        CS_TRY(cs_blame(read_merge(bpe, &parts, merge), "merge %zu", number));
    return CS_OK;
}

void cs_bpe_free(cs_bpe *bpe) {
    cs_string_map_free(&bpe->vocabulary);
    cs_pair_map_free(&bpe->ranks);
    cs_pair_map_free(&bpe->bigrams);
    free(bpe->merged);
}
