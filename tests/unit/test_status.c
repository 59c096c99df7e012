#include "base/context.h"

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
