#include "torch/torch.h"

#include "base/memory.h"
#include "safetensors/header.h"

/* The safetensors reader knows what people find in place of their weights. */
static cs_status diagnose(cs_file *file) {
    cs_header header;
    cs_status status = cs_header_read(&header, file);
    cs_header_free(&header);
    CS_TRY(status);
    return cs_fail(CS_DAMAGED, "%s: a safetensors file; give it that suffix", file->path);
}

static cs_status read_file(cs_contents *contents, const char *folder, const char *name,
                           cs_torch_check *check) {
    cs_state_dict *state = (cs_state_dict *)contents->store;
    cs_data_file *file;
    CS_TRY(cs_state_add_file(&file, state, folder, name));
    bool is_torch;
    CS_TRY(cs_torch_probe_file(&is_torch, file->file.path));
    if (!is_torch)
        return diagnose(&file->file);
    cs_torch_archive archive;
    cs_status status = cs_torch_archive_open(&archive, file, 0, file->file.size);
    if (status == CS_OK)
        status = check(contents, &archive);
    if (status == CS_OK)
        status = cs_torch_flatten(state, &archive);
    cs_torch_archive_free(&archive);
    return status;
}

static cs_status read_files(cs_contents *contents, const cs_weight_files *weights,
                            const char *folder, const cs_reading *reading, cs_torch_check *check) {
    bool is_incomplete = false;
    for (size_t i = 0; i < weights->files.count; i++) {
        cs_status status = read_file(contents, folder, weights->files.items[i], check);
        is_incomplete |= status != CS_OK;
        CS_TRY(cs_tolerate(reading->problems, status));
    }
    contents->catalog.stem = cs_stem_of(weights->files.items[0]);
    contents->has_trainers_names =
        !weights->index && !cs_torch_is_standard(weights->files.items[0]);
    CS_TRY(cs_state_catalog(contents, reading));
    if (reading->entry) /* the index has the names with their keys */
        return CS_OK;
    is_incomplete |= reading->problems && reading->problems->count > 0;
    return cs_weight_files_check_index(weights, &contents->catalog, is_incomplete,
                                       reading->problems);
}

cs_status cs_torch_open(cs_contents *contents, const char *path, const cs_reading *reading,
                        cs_torch_check *check) {
    cs_state_dict *state;
    CS_TRY(cs_state_create(&state, contents, path));
    const char *chosen = cs_path_is_folder(path) ? NULL : cs_path_name(path);
    cs_path folder;
    CS_TRY(chosen ? cs_path_parent(&folder, path) : cs_path_printf(&folder, "%s", path));
    if (!chosen || cs_torch_is_standard(chosen))
        CS_TRY(cs_copy_string(&contents->side_folder, folder.text));

    cs_weight_files weights;
    cs_status status = cs_torch_files_find(&weights, folder.text, chosen, reading);
    if (status == CS_OK)
        status = read_files(contents, &weights, folder.text, reading, check);
    cs_weight_files_free(&weights);
    return status;
}
