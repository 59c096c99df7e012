#include "support.h"

#include "base/memory.h"
#include "models/schema/formula.h"

static cs_label problem;

/* In layer 1, in a module that has its own `width`. */
static double evaluate(const char *formula) {
    CS_SCOPED_JSON config = cJSON_Parse(
        "{\"size\": 6, \"zero\": 0, \"none\": null, \"yes\": true, \"text\": \"a-b\", \"half\": "
        "0.5, "
        "\"sizes\": [3, 4], \"kinds\": [\"x\", \"y\"], \"short\": [1], \"letters\": \"FS\", "
        "\"part\": {\"size\": 9}, \"per_layer_config\": {\"01\": {\"size\": 7}}}");
    problem = (cs_label){""};
    cs_scope family = {.settings = CS_WORDS("width = 1", "twice = 2 * width", "absent ?= 5",
                                            "none ?= 5", "size ?= 5"),
                       .config = config,
                       .variable = "layer",
                       .value = 1,
                       .problem = &problem};
    cs_scope module = cs_scope_in(&family, CS_WORDS("width = size"));
    return cs_evaluate(&module, formula);
}

Test(formula, values) {
    static const struct {
        const char *formula;
        double value;
    } cases[] = {
        {"1 + 2 * 3 - 4", 3},
        {"(1 + 2) * 3 % 4", 1},
        {"7 // 2 + 1 / 4", 3.25},
        {"sqrt(16) * 0.25", 1},
        {"1 < 2 and 2 <= 2", 1},
        {"not 1 == 2", 1},
        {"0 or 0 and 1 or 8", 8},
        {"0 ? 1 : 0 ? 2 : 3", 3},
        {"twice", 12},
        {"absent + part.size", 14},
        {"none or 2", 2},
        {"missing + 1 > 0", 0},
        {"flag(yes) + count(zero)", 1},
        {"number(half) + length(sizes)", 2.5},
        {"given(none) or given(absent)", 0},
        {"has(sizes, layer + 2)", 1},
        {"has(sizes, 5)", 0},
        {"is(kinds, y) and is(text, a-b)", 1},
        {"is(letters, S) - is(letters, F)", 1},
        {"each(sizes) * each(size)", 24},
        {"own(size)", 7},
        {"1 or text", 1},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        cr_assert_eq(evaluate(cases[i].formula), cases[i].value, "%s", cases[i].formula);
        cr_assert_str_empty(problem.text, "%s", cases[i].formula);
    }
}

Test(formula, a_value_of_the_wrong_kind_is_unknown_and_is_named) {
    static const char *const cases[][2] = {
        {"zero", "zero in config.json is not a whole number from 1"},
        {"count(half)", "half in config.json is not a whole number from 0"},
        {"flag(size)", "size in config.json is neither true nor false"},
        {"number(text)", "text in config.json is not a number"},
        {"each(short)", "short in config.json is too short"},
    };
    for (size_t i = 0; i < CS_LENGTH(cases); i++) {
        cr_assert(isnan(evaluate(cases[i][0])), "%s", cases[i][0]);
        cr_assert(cs_starts_with(problem.text, cases[i][1]), "%s", problem.text);
    }
}
