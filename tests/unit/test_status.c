#include "base/context.h"
#include "colodoctor.h"
#include "train/planner/advice.h"

#include <criterion/criterion.h>
#include <stdio.h>

static void name_in_brackets(char *name, size_t size, const char *field) {
    snprintf(name, size, "[%s]%%s", field);
}

static void keep_note(void *kept, const char *text) {
    snprintf(kept, CS_MESSAGE_SIZE, "%s", text);
}

Test(status, an_option_is_named_by_its_field) {
    cs_set_error("raise {max_memory} to %d, or use `{zero_stage} 3`", 8);
    cr_assert_str_eq(cs_last_error(), "raise `max_memory` to 8, or use `zero_stage 3`");
    cs_set_error("{\"step\": {}, {open {Base}");
    cr_assert_str_eq(cs_last_error(), "{\"step\": {}, {open {Base}");
}

Test(status, a_program_renames_options_but_not_what_its_user_named) {
    cs_set_option_namer(name_in_brackets);
    cs_set_error("%s exists; pass {overwrite}%s", "{base} `base`", CS_NAME_OPTIONS(" or {out}"));
    cs_prefix_error("{select} %s", "{lr}");
    cr_assert_str_eq(cs_last_error(),
                     "[select] {lr}: {base} `base` exists; pass [overwrite] or [out]");
    char note[CS_MESSAGE_SIZE];
    cs_note(&(cs_context){.note = keep_note, .user = note}, "{include} adds %s", "{include}");
    cr_assert_str_eq(note, "[include] adds {include}");
}

Test(status, a_remedy_gives_the_fields_that_change) {
    cs_strategy asked = {.mesh = {.dp = 2, .tp = 1}, .zero_stage = 1};
    cs_remedy remedies[CS_REMEDY_COUNT] = {{.strategy = asked}};
    remedies[0].strategy.zero_stage = 3;
    remedies[0].strategy.recompute = true;
    cs_remedies_write_flags(remedies, &asked, false);
    cr_assert_str_eq(remedies[0].flags, "zero_stage 3 recompute");
}

Test(status, what_the_programs_never_ask_is_refused) {
    char path[4];
    cs_init init;
    cs_train_options options = cs_train_defaults();
    cr_assert_eq(cs_train_source(path, sizeof path, &init, &options), CS_INVALID);
    cr_assert_str_eq(cs_last_error(), "give a model with `model`");
    options.model = "gpt2";
    cr_assert_eq(cs_train_source(path, sizeof path, &init, &options), CS_INVALID);
    cs_label version;
    cr_assert_eq(cs_library_version(&version, "zlib"), CS_INVALID);
}
