/* The normalizers and pre-tokenizers of `tokenizers`, each as one or a few steps. */
#include "train/tokenizer/pipeline.h"

#include "base/memory.h"

/* The published patterns that split text into words, spelled exactly as tokenizer.json has them. */
#define CONTRACTIONS "'s|'t|'re|'ve|'m|'ll|'d"
#define WORD_PREFIX "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s+(?!\\S)|\\s+"
#define GPT2_WORDS CONTRACTIONS "| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|" SPACES
#define WORDS_WITH_NUMBERS(numbers)                                                                \
    "(?i:" CONTRACTIONS ")|" WORD_PREFIX "\\p{L}+|" numbers                                        \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|" SPACES
#define LLAMA3_WORDS WORDS_WITH_NUMBERS("\\p{N}{1,3}")
#define QWEN2_WORDS WORDS_WITH_NUMBERS("\\p{N}")
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_WORDS                                                                               \
    WORD_PREFIX UPPER "*" LOWER "+|" WORD_PREFIX UPPER "+" LOWER                                   \
                      "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|" SPACES

/* No match of the patterns above holds two characters that this one matches. They never look
 * behind, and look ahead only after white space, so each side of a boundary splits by itself. */
#define WORD_BOUNDARY "\\p{L}[^\\p{L}\\p{M}]|\\p{N}[^\\p{N}]|\\S "

static const char *const word_patterns[] = {(GPT2_WORDS), (LLAMA3_WORDS), (QWEN2_WORDS),
                                            (TEKKEN_WORDS)};

/* The members of \w in Rust, as in cs_is_word_char. */
#define WORD_CHARS                                                                                 \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{200c}\\x{200d}\\x{24b6}-\\x{24e9}"                       \
    "\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"

/* In the order of their enumerations. */
static const char *const behaviors[] = {"Removed",        "Isolated",   "MergedWithPrevious",
                                        "MergedWithNext", "Contiguous", NULL};
static const char *const forms[] = {"NFC", "NFD", "NFKC", "NFKD", NULL};

static cs_status add_step(cs_step **step, cs_tokenizer *tokenizer, cs_step_kind kind) {
    *step = &tokenizer->steps[tokenizer->step_count];
    if (tokenizer->step_count == CS_MAX_STEPS)
        return cs_not_implemented("a tokenizer of over %d steps", CS_MAX_STEPS);
    tokenizer->step_count++;
    (*step)->kind = kind;
    return CS_OK;
}

static cs_status add_plain_step(cs_tokenizer *tokenizer, cs_step_kind kind) {
    cs_step *step;
    return add_step(&step, tokenizer, kind);
}

static cs_status compile_regex(cs_pattern **pattern, const char *source) {
    CS_SCOPED(cs_text) text = {0};
    CS_TRY(cs_token_text(&text, source));
    return cs_pattern_compile(pattern, cs_str_of(&text), false);
}

static cs_status set_regex(cs_step *step, const char *source) {
    if (step->behavior == CS_ISOLATED)
        for (size_t i = 0; i < CS_LENGTH(word_patterns); i++)
            if (strcmp(source, word_patterns[i]) == 0)
                CS_TRY(compile_regex(&step->boundary, WORD_BOUNDARY));
    return compile_regex(&step->pattern, source);
}

static cs_status set_literal(cs_step *step, const char *literal) {
    CS_TRY(cs_token_text(&step->literal, literal));
    step->by_char = cs_is_one_char(cs_str_of(&step->literal));
    return cs_pattern_compile(&step->pattern, cs_str_of(&step->literal), true);
}

static cs_status read_pattern(cs_step *step, const cJSON *item) {
    const cJSON *pattern = cs_field(item, "pattern");
    const char *literal = cs_json_string(cs_field(pattern, "String"));
    const char *regex = cs_json_string(cs_field(pattern, "Regex"));
    if (!literal && !regex)
        return cs_fail(CS_DAMAGED, "its pattern is neither a String nor a Regex");
    return literal ? set_literal(step, literal) : set_regex(step, regex);
}

static cs_status add_split(cs_step **step, cs_tokenizer *tokenizer, cs_split_behavior behavior) {
    CS_TRY(add_step(step, tokenizer, CS_STEP_SPLIT));
    (*step)->behavior = behavior;
    return CS_OK;
}

static cs_status add_class_split(cs_tokenizer *tokenizer, const char *class,
                                 cs_split_behavior behavior) {
    cs_step *step;
    CS_TRY(add_split(&step, tokenizer, behavior));
    step->by_char = true;
    return set_regex(step, class);
}

static cs_status add_word_split(cs_tokenizer *tokenizer, const char *pattern) {
    cs_step *step;
    CS_TRY(add_split(&step, tokenizer, CS_ISOLATED));
    return set_regex(step, pattern);
}

static cs_status add_missing_prefix(cs_tokenizer *tokenizer, const char *prefix,
                                    bool only_at_start) {
    cs_step *step;
    CS_TRY(add_step(&step, tokenizer, CS_STEP_PREPEND));
    step->only_at_start = only_at_start;
    step->unless_present = true;
    return cs_token_text(&step->content, prefix);
}

static cs_status add_byte_level(cs_tokenizer *tokenizer, bool prefix_space, bool split) {
    if (prefix_space)
        CS_TRY(add_missing_prefix(tokenizer, " ", false));
    if (split)
        CS_TRY(add_word_split(tokenizer, GPT2_WORDS));
    return add_plain_step(tokenizer, CS_STEP_SPELL_BYTES);
}

static cs_status end_normalizers(cs_tokenizer *tokenizer) {
    tokenizer->normalized_step = tokenizer->step_count;
    return add_plain_step(tokenizer, CS_STEP_ADDED);
}

static cs_status read_form(cs_tokenizer *tokenizer, const cJSON *item) {
    cs_step *step;
    int form;
    CS_TRY(cs_field_choice(&form, item, "type", forms));
    CS_TRY(add_step(&step, tokenizer, CS_STEP_NORMALIZE));
    step->form = (cs_normal_form)form;
    return CS_OK;
}

static cs_status read_lowercase(cs_tokenizer *tokenizer, const cJSON *item) {
    (void)item;
    return add_plain_step(tokenizer, CS_STEP_LOWERCASE);
}

static cs_status read_strip(cs_tokenizer *tokenizer, const cJSON *item) {
    cs_step *step;
    CS_TRY(add_step(&step, tokenizer, CS_STEP_STRIP));
    CS_TRY(cs_field_flag(&step->strip_left, item, "strip_left", true));
    return cs_field_flag(&step->strip_right, item, "strip_right", true);
}

static cs_status read_prepend(cs_tokenizer *tokenizer, const cJSON *item) {
    cs_step *step;
    const char *prefix;
    CS_TRY(cs_field_string(&prefix, item, "prepend"));
    CS_TRY(add_step(&step, tokenizer, CS_STEP_PREPEND));
    return cs_token_text(&step->content, prefix);
}

static cs_status read_replace(cs_tokenizer *tokenizer, const cJSON *item) {
    cs_step *step;
    const char *content;
    CS_TRY(cs_field_string(&content, item, "content"));
    CS_TRY(add_step(&step, tokenizer, CS_STEP_REPLACE));
    CS_TRY(cs_token_text(&step->content, content));
    return read_pattern(step, item);
}

static cs_status read_byte_level(cs_tokenizer *tokenizer, const cJSON *item) {
    bool prefix_space, split;
    CS_TRY(cs_field_flag(&prefix_space, item, "add_prefix_space", true));
    CS_TRY(cs_field_flag(&split, item, "use_regex", true));
    return add_byte_level(tokenizer, prefix_space, split);
}

static cs_status read_metaspace(cs_tokenizer *tokenizer, const cJSON *item) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    enum { ALWAYS, FIRST, NEVER };
    const char *mark;
    bool prefix_space, split;
    int scheme = ALWAYS;
    CS_TRY(cs_field_string(&mark, item, "replacement"));
    CS_TRY(cs_field_flag(&prefix_space, item, "add_prefix_space", true));
    CS_TRY(cs_field_flag(&split, item, "split", true));
    if (cs_field(item, "prepend_scheme"))
        CS_TRY(cs_field_choice(&scheme, item, "prepend_scheme", schemes));
    cs_step *step;
    CS_TRY(add_step(&step, tokenizer, CS_STEP_REPLACE));
    CS_TRY(set_literal(step, " "));
    CS_TRY(cs_token_text(&step->content, mark));
    if (!cs_is_one_char(cs_str_of(&step->content)))
        return cs_fail(CS_DAMAGED, "its replacement is not one character");
    if (prefix_space && scheme != NEVER)
        CS_TRY(add_missing_prefix(tokenizer, mark, scheme == FIRST));
    if (!split)
        return CS_OK;
    CS_TRY(add_split(&step, tokenizer, CS_MERGED_WITH_NEXT));
    return set_literal(step, mark);
}

static cs_status read_split(cs_tokenizer *tokenizer, const cJSON *item) {
    cs_step *step;
    int behavior;
    CS_TRY(cs_field_choice(&behavior, item, "behavior", behaviors));
    CS_TRY(add_split(&step, tokenizer, (cs_split_behavior)behavior));
    CS_TRY(cs_field_flag(&step->invert, item, "invert", false));
    return read_pattern(step, item);
}

static cs_status read_digits(cs_tokenizer *tokenizer, const cJSON *item) {
    bool individual;
    CS_TRY(cs_field_flag(&individual, item, "individual_digits", false));
    return add_class_split(tokenizer, "\\p{N}", individual ? CS_ISOLATED : CS_CONTIGUOUS);
}

static cs_status read_punctuation(cs_tokenizer *tokenizer, const cJSON *item) {
    int behavior = CS_ISOLATED;
    if (cs_field(item, "behavior"))
        CS_TRY(cs_field_choice(&behavior, item, "behavior", behaviors));
    return add_class_split(tokenizer, "[\\p{P}$+<=>^`|~]", (cs_split_behavior)behavior);
}

static cs_status read_whitespace_split(cs_tokenizer *tokenizer, const cJSON *item) {
    (void)item;
    return add_class_split(tokenizer, "\\s", CS_REMOVED);
}

static cs_status read_whitespace(cs_tokenizer *tokenizer, const cJSON *item) {
    CS_TRY(read_whitespace_split(tokenizer, item));
    return add_class_split(tokenizer, "[" WORD_CHARS "]", CS_CONTIGUOUS);
}

typedef struct {
    const char *type;
    cs_status (*read)(cs_tokenizer *tokenizer, const cJSON *item);
} step_reader;

static const step_reader normalizers[] = {
    {"NFC", read_form},        {"NFD", read_form},        {"NFKC", read_form},
    {"NFKD", read_form},       {"Strip", read_strip},     {"Lowercase", read_lowercase},
    {"Prepend", read_prepend}, {"Replace", read_replace}, {NULL, NULL},
};

static const step_reader pre_tokenizers[] = {
    {"ByteLevel", read_byte_level},
    {"Metaspace", read_metaspace},
    {"Split", read_split},
    {"Digits", read_digits},
    {"Punctuation", read_punctuation},
    {"Whitespace", read_whitespace},
    {"WhitespaceSplit", read_whitespace_split},
    {NULL, NULL},
};

/* A Sequence has its members under `list_key`. */
static cs_status read_item(cs_tokenizer *tokenizer, const cJSON *item, const step_reader *readers,
                           const char *list_key) {
    const char *type;
    CS_TRY(cs_field_string(&type, item, "type"));
    if (strcmp(type, "Sequence") == 0) {
        const cJSON *list;
        CS_TRY(cs_field_list(&list, item, list_key));
        for (const cJSON *member = list->child; member; member = member->next)
            CS_TRY(read_item(tokenizer, member, readers, list_key));
        return CS_OK;
    }
    while (readers->type && strcmp(type, readers->type) != 0)
        readers++;
    if (!readers->type)
        return cs_not_implemented("%s", type);
    return cs_blame(readers->read(tokenizer, item), "%s", type);
}

static cs_status read_stage(cs_tokenizer *tokenizer, const cJSON *description, const char *key,
                            const step_reader *readers, const char *list_key) {
    const cJSON *item = cs_field(description, key);
    return cs_blame(item ? read_item(tokenizer, item, readers, list_key) : CS_OK, "%s", key);
}

cs_status cs_steps_read(cs_tokenizer *tokenizer, const cJSON *description) {
    CS_TRY(add_plain_step(tokenizer, CS_STEP_ADDED));
    CS_TRY(read_stage(tokenizer, description, "normalizer", normalizers, "normalizers"));
    CS_TRY(end_normalizers(tokenizer));
    return read_stage(tokenizer, description, "pre_tokenizer", pre_tokenizers, "pretokenizers");
}

cs_status cs_steps_of_gpt2(cs_tokenizer *tokenizer, bool prefix_space) {
    CS_TRY(add_plain_step(tokenizer, CS_STEP_ADDED));
    CS_TRY(end_normalizers(tokenizer));
    return add_byte_level(tokenizer, prefix_space, true);
}

cs_status cs_steps_of_qwen2(cs_tokenizer *tokenizer, bool prefix_space) {
    cs_step *step;
    CS_TRY(add_plain_step(tokenizer, CS_STEP_ADDED));
    CS_TRY(add_step(&step, tokenizer, CS_STEP_NORMALIZE));
    step->form = CS_NFC;
    CS_TRY(end_normalizers(tokenizer));
    CS_TRY(add_word_split(tokenizer, QWEN2_WORDS));
    return add_byte_level(tokenizer, prefix_space, false);
}

void cs_steps_free(cs_tokenizer *tokenizer) {
    for (size_t i = 0; i < tokenizer->step_count; i++) {
        cs_step *step = &tokenizer->steps[i];
        cs_added_free(&step->added);
        cs_pattern_free(step->pattern);
        cs_pattern_free(step->boundary);
        cs_text_free(&step->literal);
        cs_text_free(&step->content);
    }
}
