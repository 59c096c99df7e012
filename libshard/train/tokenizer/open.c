#include "train/tokenizer/sources.h"

#include "base/memory.h"
#include "storage/bad_download.h"
#include "storage/text_file.h"

#include <malloc.h>

static cs_status load(cs_source *source, const char *folder, const char *name) {
    CS_TRY(cs_path_join(&source->path, folder, name));
    if (!cs_path_exists(source->path.text))
        return CS_OK;
    return cs_json_load(&source->json, source->path.text, true);
}

static cs_status refuse_folder(const char *folder) {
    static const char *const others[] = {"tokenizer.model", "spiece.model", "tekken.json",
                                         "vocab.txt"};
    for (size_t i = 0; i < CS_LENGTH(others); i++) {
        cs_path path;
        CS_TRY(cs_path_join(&path, folder, others[i]));
        if (cs_path_exists(path.text))
            return cs_fail(CS_UNSUPPORTED,
                           "%s: this format is not supported; save the tokenizer with transformers "
                           "to get a tokenizer.json, or give token files (.bin or .npy)",
                           path.text);
    }
    return cs_fail(CS_INVALID,
                   "%s has no tokenizer; put the model's tokenizer.json, or its vocab.json and "
                   "merges.txt, there, or give token files (.bin or .npy)",
                   folder);
}

static cs_status load_sources(cs_sources *sources, const char *folder) {
    CS_TRY(load(&sources->description, folder, "tokenizer.json"));
    if (!sources->description.json)
        CS_TRY(load(&sources->vocabulary, folder, "vocab.json"));
    if (!sources->description.json && !sources->vocabulary.json)
        return refuse_folder(folder);
    CS_TRY(load(&sources->settings, folder, "tokenizer_config.json"));
    CS_TRY(load(&sources->special_map, folder, "special_tokens_map.json"));
    CS_TRY(load(&sources->added, folder, "added_tokens.json"));
    return load(&sources->model, folder, "config.json");
}

static void free_sources(cs_sources *sources) {
    cJSON_Delete(sources->description.json);
    cJSON_Delete(sources->vocabulary.json);
    cJSON_Delete(sources->settings.json);
    cJSON_Delete(sources->special_map.json);
    cJSON_Delete(sources->added.json);
    cJSON_Delete(sources->model.json);
#ifdef __GLIBC__
    malloc_trim(0); /* or it would keep a large vocabulary's 100 MB of small nodes */
#endif
}

static cs_status read_description(cs_tokenizer *tokenizer, const cJSON *description) {
    cs_status status = cs_bpe_read(&tokenizer->bpe, cs_field(description, "model"));
    CS_TRY(cs_blame(status, "model"));
    CS_TRY(cs_steps_read(tokenizer, description));
    const cJSON *post_processor = cs_field(description, "post_processor");
    status = post_processor ? cs_post_processor_read(tokenizer, post_processor) : CS_OK;
    return cs_blame(status, "post_processor");
}

/* Without tokenizer.json, the steps follow from the tokenizer's class, or else the model's type. */
static cs_status read_implied_steps(cs_tokenizer *tokenizer, const cs_sources *sources) {
    bool prefix_space;
    CS_TRY(cs_field_flag(&prefix_space, sources->settings.json, "add_prefix_space", false));
    const char *kind = cs_json_string(cs_field(sources->settings.json, "tokenizer_class"));
    if (!kind)
        kind = cs_json_string(cs_field(sources->model.json, "tokenizer_class"));
    if (!kind)
        kind = cs_json_string(cs_field(sources->model.json, "model_type"));
    if (!kind || cs_starts_with(kind, "GPT2Tokenizer") || strcmp(kind, "gpt2") == 0 ||
        strcmp(kind, "opt") == 0)
        return cs_steps_of_gpt2(tokenizer, prefix_space);
    if (cs_starts_with(kind, "Qwen2Tokenizer") || strcmp(kind, "qwen2") == 0 ||
        strcmp(kind, "qwen3") == 0)
        return cs_steps_of_qwen2(tokenizer, prefix_space);
    return cs_not_implemented("%s without a tokenizer.json", kind);
}

static cs_status read_merges_file(cs_bpe *bpe, const char *folder) {
    cs_path path;
    cs_text lines;
    CS_TRY(cs_path_join(&path, folder, "merges.txt"));
    CS_TRY(cs_text_load(&lines, path.text));
    cs_status status = cs_bpe_read_merge_lines(bpe, &lines);
    cs_text_free(&lines);
    return cs_explain_download(cs_blame(status, "%s", path.text), path.text);
}

static cs_status read_folder(cs_tokenizer *tokenizer, cs_sources *sources, const char *folder) {
    CS_TRY(load_sources(sources, folder));
    cs_status status = cJSON_IsTrue(cs_field(sources->settings.json, "split_special_tokens"))
                           ? cs_not_implemented("split_special_tokens")
                           : CS_OK;
    if (status == CS_OK && !sources->description.json)
        status = read_implied_steps(tokenizer, sources);
    CS_TRY(cs_blame(status, "%s", sources->settings.json ? sources->settings.path.text : folder));
    if (sources->description.json) {
        status = read_description(tokenizer, sources->description.json);
        CS_TRY(cs_blame(status, "%s", sources->description.path.text));
    } else {
        status = cs_bpe_read_vocabulary(&tokenizer->bpe, sources->vocabulary.json);
        CS_TRY(cs_blame(status, "%s", sources->vocabulary.path.text));
        CS_TRY(read_merges_file(&tokenizer->bpe, folder));
    }
    return cs_specials_read(tokenizer, sources);
}

cs_status cs_tokenizer_open(cs_tokenizer **tokenizer, const char *folder) {
    CS_TRY(CS_NEW(*tokenizer, 1));
    cs_sources sources = {0};
    cs_status status = read_folder(*tokenizer, &sources, folder);
    free_sources(&sources);
    if (status != CS_OK) {
        cs_tokenizer_free(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void cs_tokenizer_free(cs_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    cs_steps_free(tokenizer);
    cs_bpe_free(&tokenizer->bpe);
    free(tokenizer->before.ids);
    free(tokenizer->after.ids);
    free(tokenizer);
}

cs_special_tokens cs_tokenizer_specials(const cs_tokenizer *tokenizer) {
    return (cs_special_tokens){.before = tokenizer->before.ids,
                               .after = tokenizer->after.ids,
                               .before_count = tokenizer->before.count,
                               .after_count = tokenizer->after.count,
                               .end = tokenizer->end};
}
