/* What a mistyped option or command was probably meant to be. */
#include "common/options.h"

#include "base/memory.h"

#include <ctype.h>
#include <string.h>

#define LONGEST_WORD 32

static bool is_same_letter(char typed, char letter) {
    return (typed == '_' ? '-' : tolower((unsigned char)typed)) == letter;
}

/* The fewest insertions, deletions, replacements and swaps of neighbours from one to the other. */
static size_t edit_distance(cs_str a, cs_str b) {
    size_t cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= a.length; i++) {
        for (size_t j = 0; j <= b.length; j++) {
            size_t least = i + j;
            if (i > 0 && j > 0)
                least = CS_MIN(cost[i - 1][j - 1] + !is_same_letter(a.data[i - 1], b.data[j - 1]),
                               CS_MIN(cost[i - 1][j], cost[i][j - 1]) + 1);
            if (i > 1 && j > 1 && a.data[i - 1] == b.data[j - 2] && a.data[i - 2] == b.data[j - 1])
                least = CS_MIN(least, cost[i - 2][j - 2] + 1);
            cost[i][j] = least;
        }
    }
    return cost[a.length][b.length];
}

/* Without its dashes and its value. */
static cs_str bare(const char *word) {
    word += strspn(word, "-");
    return (cs_str){word, CS_MIN(strcspn(word, "="), LONGEST_WORD)};
}

static bool begins_with(cs_str word, cs_str start) {
    return start.length >= 3 && start.length <= word.length &&
           edit_distance((cs_str){word.data, start.length}, start) == 0;
}

void consider_spelling(suggestion *best, const char *spelling, const char *name) {
    cs_str typed = bare(best->typed), meant = bare(spelling);
    size_t distance = edit_distance(typed, meant);
    bool is_close = distance <= CS_MAX(typed.length, meant.length) / 3 ||
                    begins_with(meant, typed) || begins_with(typed, meant);
    if (is_close && (!best->name || distance < best->distance)) {
        best->name = name;
        best->distance = distance;
    }
}

cs_label did_you_mean(const suggestion *best) {
    return best->name ? cs_label_printf(" (did you mean %s?)", best->name) : (cs_label){""};
}
