#include "train/tokenizer/added.h"

#include "base/memory.h"

/* In the trie, leads from a node to the index of the token that ends there. */
enum { TOKEN = 256 };
/* In `bigrams`, beside a token's first or last character. The neighbour of a sensitive edge decides
 * whether the token matches, or how much it takes. */
enum { EDGE = 0x110000, SENSITIVE_EDGE };

static cs_status record_bigrams(cs_added_set *set, cs_str text, cs_added_token token) {
    cs_char previous = token.single_word ? SENSITIVE_EDGE : EDGE;
    for (size_t at = 0; at < text.length; at += cs_char_length(text.data[at])) {
        cs_char code = cs_char_at(text.data + at);
        CS_TRY(cs_pair_map_put(&set->bigrams, previous, code, 0));
        previous = code;
    }
    if (token.single_word || token.right_strip)
        CS_TRY(cs_pair_map_put(&set->bigrams, previous, SENSITIVE_EDGE, 0));
    return cs_pair_map_put(&set->bigrams, previous, EDGE, 0);
}

cs_status cs_added_insert(cs_added_set *set, cs_str text, cs_added_token token) {
    int32_t node = 0;
    for (size_t at = 0; at < text.length; at++) {
        int32_t byte = (uint8_t)text.data[at], next = cs_pair_map_get(&set->trie, node, byte);
        if (next < 0) {
            next = (int32_t)set->trie.count + 1;
            CS_TRY(cs_pair_map_put(&set->trie, node, byte, next));
        }
        node = next;
    }
    if (node == 0 || cs_pair_map_get(&set->trie, node, TOKEN) >= 0)
        return CS_OK;
    CS_TRY(CS_GROW(set->tokens, set->count));
    CS_TRY(cs_pair_map_put(&set->trie, node, TOKEN, (int32_t)set->count));
    set->tokens[set->count++] = token;
    set->starts[(uint8_t)*text.data] = true;
    return record_bigrams(set, text, token);
}

void cs_added_free(cs_added_set *set) {
    free(set->tokens);
    cs_pair_map_free(&set->trie);
    cs_pair_map_free(&set->bigrams);
}

static const cs_added_token *longest_at(size_t *end, const cs_added_set *set, cs_str text,
                                        size_t at) {
    const cs_added_token *longest = NULL;
    for (int32_t node = 0; at < text.length;) {
        node = cs_pair_map_get(&set->trie, node, (uint8_t)text.data[at++]);
        if (node < 0)
            break;
        int32_t index = cs_pair_map_get(&set->trie, node, TOKEN);
        if (index >= 0) {
            longest = &set->tokens[index];
            *end = at;
        }
    }
    return longest;
}

static bool touches_word(cs_str text, size_t start, size_t end) {
    return (start > 0 && cs_is_word_char(cs_char_at(cs_previous_char(text.data + start)))) ||
           (end < text.length && cs_is_word_char(cs_char_at(text.data + end)));
}

bool cs_added_next(cs_added_match *match, const cs_added_set *set, cs_str text) {
    for (size_t start = match->resume, end; set->count > 0 && start < text.length; start = end) {
        end = start + 1;
        const cs_added_token *token =
            set->starts[(uint8_t)text.data[start]] ? longest_at(&end, set, text, start) : NULL;
        if (!token || (token->single_word && touches_word(text, start, end)))
            continue;
        size_t taken = match->end;
        *match = (cs_added_match){start, end, end, token->id};
        if (token->left_strip && start > taken)
            match->start = taken + cs_trim_right((cs_str){text.data + taken, start - taken}).length;
        if (token->right_strip) {
            size_t from = CS_MAX(end, taken);
            match->end =
                text.length - cs_trim_left((cs_str){text.data + from, text.length - from}).length;
        }
        return true;
    }
    return false;
}

static bool has_bigram(const cs_added_set *set, cs_char left, cs_char right) {
    return cs_pair_map_get(&set->bigrams, left, right) >= 0;
}

bool cs_added_separates(const cs_added_set *set, cs_char left, cs_char right) {
    return set->count == 0 ||
           (!cs_is_space(left) && !has_bigram(set, left, right) &&
            !has_bigram(set, left, SENSITIVE_EDGE) && !has_bigram(set, SENSITIVE_EDGE, right));
}

bool cs_added_may_end_in(const cs_added_set *set, cs_char last) {
    return has_bigram(set, last, EDGE);
}
