#include "jobs/journal.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

/* Changes with the fields that entries hold, and with how any output is laid out. */
#define JOURNAL_VERSION "2 of " CS_VERSION

static cs_status digest_file(cs_memo *memo, const char *path) {
    cs_text content;
    CS_TRY(cs_file_load(&content, path, UINT64_MAX));
    cs_memo_bytes(memo, content.data, content.length);
    cs_text_free(&content);
    return CS_OK;
}

/* `config` may be NULL. */
static cs_status digest_source(cs_memo *memo, cs_checkpoint *source, const char *config) {
    const cs_store *store = source->contents.store;
    for (size_t i = 0; i < store->file_count; i++) {
        cs_file_identity identity = cs_file_identify(&store->files[i].file);
        CS_MEMO(memo, identity);
    }
    cs_catalog_remember(&source->contents.catalog, memo);
    CS_MEMO(memo, source->init.enabled);
    CS_MEMO(memo, source->init.seed);
    return config ? digest_file(memo, config) : CS_OK;
}

cs_status cs_journal_name(cs_journal *journal, cs_plan *plan, const cs_write_options *options) {
    cs_memo memo = {.digests = true};
    cs_memo_bytes(&memo, JOURNAL_VERSION, sizeof JOURNAL_VERSION);
    CS_MEMO(&memo, options->format);
    CS_MEMO(&memo, options->ranks);
    cs_plan_remember(plan, &memo);
    CS_TRY(digest_source(&memo, plan->source, cs_side_files_config(&plan->source->side_files)));
    if (plan->adapter)
        CS_TRY(digest_source(&memo, plan->adapter->checkpoint, plan->adapter->config_path.text));
    journal->name = cs_label_printf(".journal-%016" PRIx64, memo.digest);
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
        if (status == CS_OK)
            status = cs_path_delete(path.text);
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
    CS_TRY(cs_path_rename(path.text, aside.text));
    return cs_folder_sync(journal->folder);
}

cs_status cs_journal_put_back(const cs_journal *journal) {
    cs_path path, aside;
    CS_TRY(find_paths(&path, &aside, journal));
    CS_TRY(cs_path_rename(aside.text, path.text));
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
    return cs_path_rename(next.text, path.text);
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
    CS_TRY(cs_path_delete(path.text));
    return cs_folder_sync(journal->folder);
}

void cs_journal_free(cs_journal *journal) {
    cs_background_free(journal->saving);
    journal->saving = NULL;
    cs_text_free(&journal->entry);
}
