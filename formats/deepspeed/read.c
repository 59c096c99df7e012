/* Opening a ZeRO checkpoint. Only rank 0's pickles stay in memory meanwhile. */
#include "deepspeed/deepspeed.h"

#include "base/context.h"
#include "base/input_limits.h"
#include "storage/path.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* ---- Which files make it up, going by their names ---- */

typedef struct {
    cs_path path;
    const char *prefix; /* static: what the optimizer states' names start with */
    int ranks;          /* one more than the highest rank that has optimizer states, or 0 */
} tag_folder;

#define RANK_MARK "zero_pp_rank_"
#define BF16_MARK "bf16_"
#define STATES "*mp_rank_*_states.pt"

static const char *const pointers[] = {"latest", "latest_universal"};

/* The first pattern that any name matches decides. */
static const struct {
    const char *pattern, *kind, *remedy;
} refusals[] = {
    {"zero", "a DeepSpeed universal checkpoint", "use the ZeRO checkpoint that it was made from"},
    {"offloaded_tensors", "a DeepSpeed checkpoint offloaded to NVMe",
     "save it again without NVMe offload"},
    {"*expert_*_model_states.pt", "a DeepSpeed mixture of experts (MoE)",
     "export it with DeepSpeed"},
    {"layer_*_states.pt", "a DeepSpeed checkpoint split by pipeline parallelism",
     "export it with its own trainer"},
    {"*mp_rank_01_*_states.pt",
     "a DeepSpeed checkpoint split by model parallelism (AutoTP or Megatron)",
     "export it with its own trainer"},
};

static const char *first_match(const cs_names *names, const char *pattern) {
    for (size_t i = 0; i < names->count; i++)
        if (fnmatch(pattern, names->items[i], FNM_PERIOD) == 0)
            return names->items[i];
    return NULL;
}

static bool find_pointer(cs_path *pointer, const char *folder) {
    for (size_t i = 0; i < CS_LENGTH(pointers); i++)
        if (cs_path_join(pointer, folder, pointers[i]) == CS_OK && cs_path_exists(pointer->text) &&
            !cs_path_is_folder(pointer->text))
            return true;
    return false;
}

/* Finds the tag that a `latest` file names, and lists its folder. */
static cs_status follow(cs_path *tag, cs_names *entries, const char *folder, const char *pointer) {
    CS_SCOPED(cs_text) content = {0};
    CS_TRY(cs_file_load(&content, pointer, NAME_MAX + 2));
    content.data[strcspn(content.data, "\r\n")] = '\0';
    if (!cs_is_entry_name(content.data))
        return cs_fail(CS_DAMAGED, "%s: it does not name a folder beside it", pointer);
    CS_TRY(cs_path_printf(tag, "%s/%s", folder, content.data));
    if (cs_path_is_folder(tag->text))
        CS_TRY(cs_folder_list(entries, tag->text));
    if (!first_match(entries, STATES))
        return cs_fail(CS_DAMAGED,
                       "%s names %s, which is missing or has no DeepSpeed states; name a tag's "
                       "folder instead",
                       pointer, tag->text);
    return CS_OK;
}

/* An exported model often keeps `latest` after the tags have been deleted. */
cs_status cs_deepspeed_probe(bool *matches, const cs_probed *probed) {
    cs_path pointer, tag;
    *matches = first_match(&probed->entries, STATES);
    if (*matches || !find_pointer(&pointer, probed->path))
        return CS_OK;
    bool has_other_weights = false;
    for (size_t i = 0; i < probed->weights.count; i++)
        has_other_weights |= !cs_name_matches(CS_DEEPSPEED_FILES, probed->weights.items[i]);
    CS_SCOPED(cs_names) entries = {0};
    cs_status status = follow(&tag, &entries, probed->path, pointer.text);
    *matches = status == CS_OK || !has_other_weights;
    return cs_unless_damaged(status);
}

static cs_status count_ranks(tag_folder *folder, const cs_names *entries) {
    for (size_t i = 0; i < entries->count; i++) {
        const char *name = entries->items[i];
        const char *prefix = cs_starts_with(name, BF16_MARK) ? BF16_MARK : "";
        if (fnmatch(RANK_MARK "[0-9]*_mp_rank_00_optim_states.pt", name + strlen(prefix), 0) != 0)
            continue;
        long rank = strtol(name + strlen(prefix) + strlen(RANK_MARK), NULL, 10);
        if (rank >= CS_MAX_RANKS) {
            cs_set_error(CS_PAST_LIMIT("ranks", CS_MAX_RANKS));
            return cs_blame(CS_DAMAGED, "%s/%s", folder->path.text, name);
        }
        if (folder->prefix && strcmp(folder->prefix, prefix) != 0)
            return cs_fail(CS_DAMAGED,
                           "%s: %s and the other optimizer states are from different runs; copy "
                           "the checkpoint again into an empty folder",
                           folder->path.text, name);
        folder->prefix = prefix;
        folder->ranks = CS_MAX(folder->ranks, (int)rank + 1);
    }
    return CS_OK;
}

static cs_status read_names(tag_folder *folder, const cs_names *entries) {
    for (size_t i = 0; i < CS_LENGTH(refusals); i++) {
        const char *name = first_match(entries, refusals[i].pattern);
        if (name)
            return cs_fail(CS_UNSUPPORTED, "%s: it has %s, so it is %s, which is not read; %s",
                           folder->path.text, name, refusals[i].kind, refusals[i].remedy);
    }
    return count_ranks(folder, entries);
}

/* Follows `latest`, and refuses the kinds of checkpoint that the names give away. */
static cs_status find_folder(tag_folder *folder, const cs_probed *probed,
                             const cs_context *context) {
    *folder = (tag_folder){.path = probed->folder};
    cs_path pointer;
    if (first_match(&probed->entries, STATES) || !find_pointer(&pointer, probed->path))
        return read_names(folder, &probed->entries);
    CS_SCOPED(cs_names) entries = {0};
    CS_TRY(follow(&folder->path, &entries, probed->path, pointer.text));
    cs_note(context, "using %s, DeepSpeed's latest tag", folder->path.text);
    return read_names(folder, &entries);
}

static cs_status optimizer_path(cs_path *path, const tag_folder *folder, int rank) {
    return cs_path_printf(path, "%s/%s" RANK_MARK "%d_mp_rank_00_optim_states.pt",
                          folder->path.text, folder->prefix, rank);
}

/* Before stage 3, only rank 0 has model states. */
static cs_status model_path(cs_path *path, const tag_folder *folder, int stage, int rank) {
    if (stage < 3)
        return cs_path_join(path, folder->path.text, "mp_rank_00_model_states.pt");
    return cs_path_printf(path, "%s/" RANK_MARK "%d_mp_rank_00_model_states.pt", folder->path.text,
                          rank);
}

/* ---- Reading them ---- */

#define MAX_COUNT ((int64_t)1 << 50)

typedef cs_status read_rank_fn(cs_zero_reader *reader, const cs_torch_archive *archive, int rank);

static cs_status open_archive(cs_torch_archive *archive, cs_data_file *file, const cs_path *path) {
    CS_TRY(cs_file_open(&file->file, path->text));
    return cs_torch_archive_open(archive, file, 0, file->file.size);
}

/* `first` is rank 0's archive. The other ranks' files follow its file. */
static cs_status read_rank(cs_zero_reader *reader, read_rank_fn *read,
                           const cs_torch_archive *first, int rank, const cs_path *path) {
    CS_SCOPED(cs_torch_archive) own = {0};
    if (rank > 0)
        CS_TRY(open_archive(&own, first->file + rank, path));
    return cs_blame(read(reader, rank == 0 ? first : &own, rank), "%s", path->text);
}

static cs_status check_rank_count(const tag_folder *folder, int64_t ranks) {
    if (ranks == folder->ranks)
        return CS_OK;
    bool is_short = ranks > folder->ranks;
    cs_path path;
    CS_TRY(optimizer_path(&path, folder, is_short ? folder->ranks : folder->ranks - 1));
    return cs_fail(
        CS_DAMAGED, "%s: rank 0's file is one of %" PRId64 ", so this file is %s", path.text, ranks,
        is_short ? "missing; copy every host's files into one folder"
                 : "left over from another run; copy the checkpoint again into an empty folder");
}

/* 0 if it is absent or absurd. */
static int64_t count_in(const cs_py *object, const char *key) {
    int64_t count;
    return cs_py_integer(cs_py_get(object, key), &count) && count > 0 && count < MAX_COUNT ? count
                                                                                           : 0;
}

static void read_loss_scale(cs_train_state *train, const cs_py *scaler) {
    double scale;
    if (!cs_py_number(cs_py_get(scaler, "cur_scale"), &scale) || !isfinite(scale) || scale < 1)
        return;
    train->loss_scale = scale;
    int64_t steps = count_in(scaler, "cur_iter"), window = count_in(scaler, "scale_window"), last;
    if (window > 0 && cs_py_integer(cs_py_get(scaler, "last_overflow_iter"), &last) && last >= -1 &&
        last < steps)
        train->clean_steps = (steps - last - 1) % window;
}

/* Before 0.13.2, DeepSpeed made Adam allocate its moments by a step with gradients of zero. */
static bool took_dummy_step(const cs_py *model) {
    const char *version = cs_py_string(cs_py_get(model, "ds_version"));
    return !version || strverscmp(version, "0.13.2") < 0;
}

static void read_train_state(cs_zero_reader *reader, const cs_context *context) {
    cs_catalog *catalog = reader->catalog;
    int64_t steps = count_in(reader->model.root, "global_steps"), updates = reader->outline.updates;
    int64_t applied = CS_MAX(steps - count_in(reader->model.root, "skipped_steps"), 0);
    int64_t lead = updates > 0 ? updates - applied : 0;
    /* A run that once restarted without its optimizer differs too, so this proves no damage. */
    if (lead != 0 && !(lead == 1 && took_dummy_step(reader->model.root)))
        cs_note(context,
                "%s counts %" PRId64 " updates and the optimizer states %" PRId64
                "; they may be from different checkpoints",
                reader->model.file->file.path, applied, updates);
    catalog->train =
        (cs_train_state){.present = true, .step = steps, .updates = applied, .adam_lead = lead};
    bool is_fp16 = false;
    for (size_t i = 0; i < catalog->count; i++) {
        const cs_tensor *tensor = &catalog->tensors[i];
        is_fp16 |= tensor->dtype[CS_WORKING] == CS_F16 && tensor->dtype[CS_MASTER] == CS_F32;
    }
    if (is_fp16)
        read_loss_scale(&catalog->train,
                        cs_zero_optimizer_entry(&reader->optimizer, "loss_scaler"));
}

static cs_status refuse_model_parallel(const cs_torch_archive *model) {
    if (count_in(model->root, "mp_world_size") <= 1)
        return CS_OK;
    return cs_fail(
        CS_UNSUPPORTED,
        "%s: it is one part of a DeepSpeed checkpoint split by model parallelism (AutoTP "
        "or Megatron), which is not read; export it with its own trainer",
        model->file->file.path);
}

cs_status cs_deepspeed_check_file(cs_contents *contents, const cs_torch_archive *archive) {
    /* Lightning's export keeps DeepSpeed's settings, but has neither of these two. */
    bool has_module = cs_py_get(archive->root, "module") != NULL;
    if (!cs_py_get(archive->root, "ds_version") ||
        (!has_module && !cs_zero_optimizer_entry(archive, "partition_count")))
        return CS_OK;
    CS_TRY(refuse_model_parallel(archive));
    const char *path = archive->file->file.path;
    int64_t stage =
        count_in(cs_py_get(cs_py_get(archive->root, "ds_config"), "zero_optimization"), "stage");
    if (stage == 3 || !has_module)
        return cs_fail(CS_UNSUPPORTED,
                       "%s: it is one rank's part of a DeepSpeed ZeRO checkpoint; give the folder "
                       "that has all the ranks' files",
                       path);
    contents->omits_frozen = cs_zero_omits_frozen(archive, stage);
    return CS_OK;
}

/* Without ZeRO, the model states have the whole weights, and list no partitions. */
static cs_status open_unpartitioned(cs_contents *contents, const tag_folder *folder,
                                    const cs_reading *reading) {
    cs_path path;
    cs_data_file file = {0};
    cs_torch_archive model = {0};
    CS_TRY(model_path(&path, folder, 0, 0));
    bool exists = cs_path_exists(path.text);
    cs_status status = exists ? open_archive(&model, &file, &path) : CS_OK;
    bool is_whole = exists && cs_py_length(cs_py_get(model.root, "param_shapes")) == 0;
    cs_torch_archive_free(&model);
    cs_data_file_close(&file);
    CS_TRY(status);
    if (!is_whole)
        return cs_fail(CS_DAMAGED,
                       "%s: the ranks' *_optim_states.pt files are missing; copy every host's "
                       "files into one folder",
                       folder->path.text);
    contents->format = "pytorch";
    return cs_torch_open(contents, &(cs_probed){path.text, .folder = folder->path}, reading,
                         cs_deepspeed_check_file);
}

static cs_status read_first_rank(cs_zero_reader *reader, const tag_folder *folder) {
    cs_data_file *files = reader->store->base.files;
    cs_path path;
    CS_TRY(optimizer_path(&path, folder, 0));
    CS_TRY(open_archive(&reader->optimizer, files, &path));
    CS_TRY(cs_blame(cs_zero_read_outline(&reader->outline, &reader->optimizer), "%s", path.text));
    CS_TRY(check_rank_count(folder, reader->outline.ranks));
    CS_TRY(cs_blame(cs_zero_read_groups(reader), "%s", path.text));

    CS_TRY(model_path(&path, folder, reader->outline.stage, 0));
    CS_TRY(open_archive(&reader->model, files + folder->ranks, &path));
    CS_TRY(refuse_model_parallel(&reader->model));
    return cs_blame(cs_zero_list_tensors(reader), "%s", path.text);
}

static cs_status read_ranks(cs_zero_reader *reader, const tag_folder *folder) {
    CS_TRY(read_first_rank(reader, folder));
    for (int rank = 0; rank < folder->ranks; rank++) {
        cs_path path;
        CS_TRY(optimizer_path(&path, folder, rank));
        CS_TRY(read_rank(reader, cs_zero_read_partitions, &reader->optimizer, rank, &path));
        /* The other ranks' model states are slow to parse, and add nothing else. */
        if (reader->frozen_count == 0)
            continue;
        CS_TRY(model_path(&path, folder, reader->outline.stage, rank));
        CS_TRY(read_rank(reader, cs_zero_read_frozen, &reader->model, rank, &path));
    }
    return CS_OK;
}

cs_status cs_deepspeed_open(cs_contents *contents, const cs_probed *probed,
                            const cs_reading *reading) {
    tag_folder folder;
    cs_zero_reader reader = {.catalog = &contents->catalog};
    CS_TRY(find_folder(&folder, probed, reading->context));
    /* transformers' Trainer saves the config and tokenizer beside `latest`. */
    if (cs_names_contain(&probed->entries, CS_CONFIG_NAME))
        CS_TRY(cs_copy_string(&contents->side_folder, probed->path));
    if (folder.ranks == 0)
        return open_unpartitioned(contents, &folder, reading);
    CS_TRY(cs_copy_string(&contents->path, folder.path.text));
    CS_TRY(cs_zero_store_create(&reader.store, contents, folder.ranks));
    cs_status status = read_ranks(&reader, &folder);
    if (status == CS_OK)
        read_train_state(&reader, reading->context);
    contents->has_trainers_names = true;
    contents->omits_frozen = cs_zero_omits_frozen(&reader.model, reader.outline.stage);
    cs_torch_archive_free(&reader.optimizer);
    cs_torch_archive_free(&reader.model);
    free(reader.groups);
    return status;
}
