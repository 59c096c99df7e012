#include "jobs/journal.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"
#include "storage/stall.h"

#include <errno.h>
#include <inttypes.h>
#include <isa-l/crc64.h>
#include <stdio.h>

/* Changes with the fields that entries hold, and with how any output is laid out. */
#define JOURNAL_VERSION "1 of " CS_VERSION

static void mix_bytes(uint64_t *digest, const void *data, size_t size) {
    *digest = crc64_ecma_refl(*digest, data, size);
}

static void mix_string(uint64_t *digest, const char *text) {
    mix_bytes(digest, text, strlen(text) + 1);
}

#define MIX(digest, ...)                                                                           \
    mix_bytes(digest, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

static cs_status mix_file(uint64_t *digest, const char *path) {
    cs_text content;
    CS_TRY(cs_file_load(&content, path, UINT64_MAX));
    mix_bytes(digest, content.data, content.length);
    cs_text_free(&content);
    return CS_OK;
}

static void mix_tensor(uint64_t *digest, const cs_tensor *tensor) {
    const cs_split *split = &tensor->split;
    mix_string(digest, tensor->name);
    mix_bytes(digest, tensor->shape.dims, (size_t)tensor->shape.ndim * sizeof(int64_t));
    mix_bytes(digest, tensor->dtype, sizeof tensor->dtype);
    MIX(digest, tensor->file, (int64_t)tensor->origin, tensor->is_dequantized, split->count,
        split->head_size);
    mix_bytes(digest, split->placements, sizeof split->placements);
    for (int i = 0; i < split->section_count; i++)
        MIX(digest, split->section_axis, split->sections[i], split->repeat[i]);
}

static void mix_catalog(uint64_t *digest, const cs_catalog *catalog) {
    CS_FOR_EACH_AXIS (axis)
        MIX(digest, cs_axis_size(catalog->mesh, axis));
    MIX(digest, catalog->layout, catalog->is_compressed);
    for (size_t i = 0; i < catalog->count; i++)
        mix_tensor(digest, &catalog->tensors[i]);
    for (size_t i = 0; i < catalog->metadata.keys.count; i++) {
        mix_string(digest, catalog->metadata.keys.items[i]);
        mix_string(digest, catalog->metadata.values.items[i]);
    }
}

static cs_status mix_source(uint64_t *digest, const cs_checkpoint *source) {
    const cs_store *store = source->contents.store;
    for (size_t i = 0; i < store->file_count; i++) {
        cs_file_identity identity = cs_file_identify(&store->files[i].file);
        mix_bytes(digest, &identity, sizeof identity);
    }
    mix_catalog(digest, &source->contents.catalog);
    MIX(digest, source->init.enabled, (int64_t)source->init.seed);
    const char *config = cs_side_files_config(&source->side_files);
    return config ? mix_file(digest, config) : CS_OK;
}

static void mix_flow(uint64_t *digest, const cs_plan *plan, const cs_flow *flow) {
    MIX(digest, (int64_t)flow->tensor, (int64_t)flow->source_tensor, flow->source_role,
        flow->source_dtype, flow->role_count, flow->roles[0]);
    const cs_change *change = plan->target.tensors[flow->tensor].change;
    if (!change)
        return;
    MIX(digest, change->is_transposed, change->is_alias, change->replacement != NULL);
    mix_bytes(digest, &change->scale, sizeof change->scale);
}

cs_status cs_journal_name(cs_journal *journal, const cs_plan *plan,
                          const cs_write_options *options) {
    uint64_t digest = 0;
    mix_string(&digest, JOURNAL_VERSION);
    MIX(&digest, options->format, options->ranks.first, options->ranks.count, plan->clamp);
    CS_TRY(mix_source(&digest, plan->source));
    if (plan->adapter)
        CS_TRY(mix_source(&digest, plan->adapter->checkpoint));
    mix_catalog(&digest, &plan->target);
    for (size_t i = 0; i < plan->flow_count; i++)
        mix_flow(&digest, plan, &plan->flows[i]);
    journal->name = cs_label_printf(".journal-%016" PRIx64, digest);
    return CS_OK;
}

static cs_status find_path(cs_path *path, const cs_journal *journal) {
    return cs_path_join(path, journal->folder, journal->name.text);
}

/* Where an entry is while it does not count. */
static cs_status find_paths(cs_path *path, cs_path *aside, const cs_journal *journal) {
    CS_TRY(find_path(path, journal));
    return cs_path_printf(aside, "%s.next", path->text);
}

static cs_status move_entry(const cs_path *from, const cs_path *to) {
    cs_storage_call call;
    cs_call_begin(&call, "renaming", from->text);
    bool is_moved = rename(from->text, to->text) == 0;
    return cs_call_end(&call, is_moved ? CS_OK : cs_fail_errno("cannot write %s", to->text));
}

static bool is_data(const cs_store *output, const char *path) {
    for (size_t i = 0; i < output->file_count; i++)
        if (output->files[i].file.path && strcmp(output->files[i].file.path, path) == 0)
            return true;
    return false;
}

static cs_status remove_all_but_data(const cs_journal *journal, const char *folder) {
    cs_names entries;
    cs_status status = cs_folder_list(&entries, folder);
    for (size_t i = 0; status == CS_OK && i < entries.count; i++) {
        const char *name = entries.items[i];
        cs_path path;
        status = cs_path_join(&path, folder, name);
        if (status != CS_OK || strcmp(name, journal->name.text) == 0 ||
            is_data(journal->output, path.text))
            continue;
        if (cs_path_is_folder(path.text))
            status = remove_all_but_data(journal, path.text);
        if (status == CS_OK && remove(path.text) != 0 && errno != ENOTEMPTY && errno != EEXIST)
            status = cs_fail_errno("cannot remove %s", path.text);
    }
    cs_names_free(&entries);
    return status;
}

cs_status cs_journal_take(cs_memo *memo, const cs_journal *journal) {
    *memo = (cs_memo){.recalls = true};
    cs_path path, aside;
    CS_TRY(find_paths(&path, &aside, journal));
    CS_TRY(cs_file_load(&memo->bytes, path.text, UINT64_MAX));
    uint32_t checksum = 0;
    CS_MEMO(memo, checksum);
    if (memo->is_stale || checksum != cs_crc32c(memo->bytes.data + memo->recalled,
                                                memo->bytes.length - memo->recalled))
        memo->recalled = memo->bytes.length; /* so nothing of it is recalled */
    CS_TRY(move_entry(&path, &aside));
    return cs_folder_sync(journal->folder);
}

cs_status cs_journal_put_back(const cs_journal *journal) {
    cs_path path, aside;
    CS_TRY(find_paths(&path, &aside, journal));
    CS_TRY(move_entry(&aside, &path));
    return remove_all_but_data(journal, journal->folder);
}

static cs_status save_entry(void *state, const cs_context *context) {
    const cs_journal *journal = state;
    const cs_store *output = journal->output;
    for (size_t i = 0; i < output->file_count; i++) {
        CS_TRY(cs_progress(context, "syncing", i, output->file_count));
        if (output->files[i].file.path)
            CS_TRY(cs_file_sync(&output->files[i].file));
    }
    if (!cs_journal_has_entry(journal))
        CS_TRY(cs_folder_sync_tree(journal->folder));
    cs_path path, next;
    CS_TRY(find_paths(&path, &next, journal));
    CS_TRY(cs_file_save(next.text, &journal->entry));
    return move_entry(&next, &path);
}

cs_status cs_journal_record(cs_journal *journal, cs_memo *memo) {
    cs_status status = cs_text_status(&memo->bytes);
    if (status == CS_OK)
        status = cs_journal_settle(journal);
    if (status == CS_OK) {
        uint32_t checksum = cs_crc32c(memo->bytes.data, memo->bytes.length);
        cs_text_append(&journal->entry, &checksum, sizeof checksum);
        cs_text_append(&journal->entry, memo->bytes.data, memo->bytes.length);
        status = cs_background_start(&journal->saving, save_entry, journal, &(cs_context){0});
    }
    cs_text_free(&memo->bytes);
    return status;
}

cs_status cs_journal_settle(cs_journal *journal) {
    cs_status status =
        journal->saving ? cs_background_await(journal->saving, &(cs_context){0}) : CS_OK;
    cs_journal_free(journal);
    return status;
}

bool cs_journal_has_entry(const cs_journal *journal) {
    cs_path path;
    return journal->folder && find_path(&path, journal) == CS_OK && cs_path_exists(path.text);
}

cs_status cs_journal_discard(cs_journal *journal) {
    if (!cs_journal_has_entry(journal))
        return CS_OK;
    cs_path path;
    CS_TRY(find_path(&path, journal));
    if (remove(path.text) != 0)
        return cs_fail_errno("cannot remove %s", path.text);
    return cs_folder_sync(journal->folder);
}

void cs_journal_free(cs_journal *journal) {
    cs_background_free(journal->saving);
    journal->saving = NULL;
    cs_text_free(&journal->entry);
}
