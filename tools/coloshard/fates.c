#include "fates.h"

#include "base/memory.h"

#include <string.h>

static void put_fate(cs_json_writer *json, const cs_fate *fate) {
    cs_json_begin_object(json, NULL);
    cs_json_put_string(json, "name", fate->name);
    cs_json_put_counts(json, "shape", fate->shape.dims, fate->shape.ndim);
    cs_json_begin_array(json, "stored");
    for (size_t i = 0; i < fate->stored.count; i++)
        cs_json_put_string(json, NULL, fate->stored.items[i]);
    cs_json_end_array(json);
    cs_json_put_string(json, "how", fate->how);
    cs_json_begin_object(json, "roles");
    CS_FOR_EACH_ROLE (role) {
        if (fate->roles[role].dtype == CS_NO_DTYPE)
            continue;
        cs_json_begin_object(json, cs_role_name(role));
        cs_json_put_string(json, "dtype", cs_dtype_name(fate->roles[role].dtype));
        cs_json_put_string(json, "stored_role", cs_role_name(fate->roles[role].stored_role));
        cs_json_put_string(json, "stored_dtype", cs_dtype_name(fate->roles[role].stored_dtype));
        cs_json_end_object(json);
    }
    cs_json_end_object(json);
    cs_json_end_object(json);
}

/* "a.*.gate and a.*.up (16 tensors)", or nothing if the one source has the tensor's own name. */
static cs_label sources_label(const cs_fate *fate) {
    const cs_strings *stored = &fate->stored;
    if (!fate->name || stored->count == 0 ||
        (stored->count == 1 && strcmp(fate->name, stored->items[0]) == 0))
        return (cs_label){""};
    cs_label label = without_numbers(stored->items[0]);
    for (size_t i = 1; i < stored->count; i++) {
        cs_label next = without_numbers(stored->items[i]);
        if (!strstr(label.text, next.text))
            label = cs_label_printf("%s, %s", label.text, next.text);
    }
    return stored->count > 1 ? cs_label_printf("%zu of %s", stored->count, label.text) : label;
}

/* "split; working BF16 from master F32" */
static cs_label how_label(const cs_fate *fate) {
    cs_label label = cs_label_printf("%s%s", fate->name ? "" : "left out: ", fate->how);
    CS_FOR_EACH_ROLE (role) {
        cs_dtype dtype = fate->roles[role].dtype, stored = fate->roles[role].stored_dtype;
        cs_role stored_role = fate->roles[role].stored_role;
        if (dtype == CS_NO_DTYPE)
            continue;
        if (stored_role != role)
            label = cs_label_printf("%s; %s %s from %s %s", label.text, cs_role_name(role),
                                    cs_dtype_name(dtype), cs_role_name(stored_role),
                                    cs_dtype_name(stored));
        else if (dtype != stored)
            label = cs_label_printf("%s; %s to %s", label.text, cs_dtype_name(stored),
                                    cs_dtype_name(dtype));
    }
    return label;
}

static void count_fate(fates *self, const cs_fate *fate) {
    cs_label name = without_numbers(fate->name ? fate->name : fate->stored.items[0]);
    cs_label sources = sources_label(fate), how = how_label(fate);
    size_t at = 0;
    while (at < self->kind_count && (strcmp(self->kinds[at].name.text, name.text) != 0 ||
                                     strcmp(self->kinds[at].sources.text, sources.text) != 0 ||
                                     strcmp(self->kinds[at].how.text, how.text) != 0))
        at++;
    if (at == MAX_FATE_KINDS) {
        self->beyond_kinds++;
        return;
    }
    self->kind_count = CS_MAX(self->kind_count, at + 1);
    self->kinds[at].name = name;
    self->kinds[at].sources = sources;
    self->kinds[at].how = how;
    self->kinds[at].count++;
}

static void take_fate(void *user, const cs_fate *fate) {
    fates *self = user;
    if (self->as_json)
        put_fate(&self->json, fate);
    else
        count_fate(self, fate);
}

void watch_fates(fates *self, arguments *parsed) {
    if (!parsed->write.dry_run || (parsed->common.quiet && !parsed->common.json))
        return;
    parsed->write.fate = take_fate;
    parsed->write.user = self;
    self->as_json = parsed->common.json;
    if (self->as_json) {
        self->json = begin_json(2);
        cs_json_begin_array(&self->json, "tensors");
    }
}

cs_json_writer begin_json_with(fates *self) {
    if (!self || !self->as_json)
        return begin_json(1);
    cs_json_writer json = self->json;
    self->json = (cs_json_writer){0};
    cs_json_end_array(&json);
    json.line_depth = 1;
    return json;
}

void show_fates(const fates *self) {
    if (!self || self->kind_count == 0)
        return;
    size_t width = 0;
    for (size_t i = 0; i < self->kind_count; i++)
        width = CS_MAX(width, CS_MIN(strlen(self->kinds[i].name.text), 80));
    for (size_t i = 0; i < self->kind_count; i++) {
        print_line("%7s  %-*s  %s", cs_count_label(self->kinds[i].count).text, (int)width,
                   self->kinds[i].name.text, self->kinds[i].how.text);
        if (*self->kinds[i].sources.text)
            print_line("%7s    from %s", "", self->kinds[i].sources.text);
    }
    if (self->beyond_kinds > 0)
        print_line("%7s  more, which --json lists", cs_count_label(self->beyond_kinds).text);
    print_line("%s", "");
}

void fates_free(fates *self) {
    cs_text_free(&self->json.text);
}
