#include "describe.h"

#include "common/console.h"

#include <string.h>

uint64_t total_bytes(const cs_summary *summary) {
    uint64_t total = 0;
    CS_FOR_EACH_ROLE (role)
        total += summary->bytes[role];
    return total;
}

cs_label roles_label(const bool has_role[CS_ROLE_COUNT]) {
    cs_label list = {""};
    CS_FOR_EACH_ROLE (role)
        if (has_role[role])
            list = cs_label_printf("%s%s%s", list.text, *list.text ? ", " : "", cs_role_name(role));
    return list;
}

cs_label layout_label(const cs_summary *summary) {
    cs_label mesh = cs_mesh_label(summary->mesh);
    if (strcmp(summary->layout, "rules") == 0)
        return cs_label_printf("%s, by the %s rules", mesh.text,
                               summary->family ? summary->family : "family's");
    bool is_storage = strcmp(summary->layout, "storage") == 0;
    return cs_label_printf("%s, %s", mesh.text,
                           is_storage ? "storage sharding only" : "custom layout");
}

void put_mesh(cs_json_writer *json, const cs_summary *summary) {
    if (!summary->layout)
        return;
    put_mesh_shape(json, summary->mesh);
    cs_json_put_string(json, "layout", summary->layout);
}

void put_roles(cs_json_writer *json, const bool has_role[CS_ROLE_COUNT]) {
    cs_json_begin_array(json, "roles");
    CS_FOR_EACH_ROLE (role)
        if (has_role[role])
            cs_json_put_string(json, NULL, cs_role_name(role));
    cs_json_end_array(json);
}

void begin_tensor(cs_json_writer *json, const cs_tensor_info *tensor) {
    cs_json_begin_object(json, NULL);
    cs_json_put_string(json, "name", tensor->name);
    cs_json_put_string(json, "dtype", cs_dtype_name(tensor->dtype[CS_WORKING]));
    cs_json_put_counts(json, "shape", tensor->shape.dims, tensor->shape.ndim);
}
