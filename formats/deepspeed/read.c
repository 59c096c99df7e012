/* Opening a ZeRO checkpoint. Only rank 0's pickles stay in memory meanwhile. */
#include "deepspeed/deepspeed.h"

#include "base/context.h"
#include "base/memory.h"
#include "deepspeed/folder.h"
#include "deepspeed/reader.h"
#include "torch/torch.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define MAX_COUNT ((int64_t)1 << 50)

typedef cs_status read_rank_fn(cs_zero_reader *reader, const cs_torch_archive *archive, int rank);

static cs_status open_archive(cs_torch_archive *archive, cs_data_file *file, const cs_path *path) {
    CS_TRY(cs_file_open(&file->file, path->text));
    return cs_torch_archive_open(archive, file, 0, file->file.size);
}

/* `first` is rank 0's archive. The other ranks' files follow its file. */
static cs_status read_rank(cs_zero_reader *reader, read_rank_fn *read,
                           const cs_torch_archive *first, int rank, const cs_path *path) {
    cs_torch_archive own = {0};
    cs_status status = rank == 0 ? CS_OK : open_archive(&own, first->file + rank, path);
    if (status == CS_OK) {
        status = read(reader, rank == 0 ? first : &own, rank);
        status = cs_blame(status, "%s", path->text);
    }
    cs_torch_archive_free(&own);
    return status;
}

static cs_status check_rank_count(const cs_zero_folder *folder, int64_t ranks) {
    if (ranks == folder->ranks)
        return CS_OK;
    bool is_short = ranks > folder->ranks;
    cs_path path;
    CS_TRY(cs_zero_optimizer_path(&path, folder, is_short ? folder->ranks : folder->ranks - 1));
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
static cs_status open_unpartitioned(cs_contents *contents, const cs_zero_folder *folder,
                                    const cs_reading *reading) {
    cs_path path;
    cs_data_file file = {0};
    cs_torch_archive model = {0};
    CS_TRY(cs_zero_model_path(&path, folder, 0, 0));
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
    return cs_torch_open(contents, path.text, reading, cs_deepspeed_check_file);
}

static cs_status read_first_rank(cs_zero_reader *reader, const cs_zero_folder *folder) {
    cs_data_file *files = reader->store->base.files;
    cs_path path;
    CS_TRY(cs_zero_optimizer_path(&path, folder, 0));
    CS_TRY(open_archive(&reader->optimizer, files, &path));
    cs_status status = cs_zero_read_outline(&reader->outline, &reader->optimizer);
    CS_TRY(cs_blame(status, "%s", path.text));
    CS_TRY(check_rank_count(folder, reader->outline.ranks));
    status = cs_zero_read_groups(reader);
    CS_TRY(cs_blame(status, "%s", path.text));

    CS_TRY(cs_zero_model_path(&path, folder, reader->outline.stage, 0));
    CS_TRY(open_archive(&reader->model, files + folder->ranks, &path));
    CS_TRY(refuse_model_parallel(&reader->model));
    status = cs_zero_list_tensors(reader);
    return cs_blame(status, "%s", path.text);
}

static cs_status read_ranks(cs_zero_reader *reader, const cs_zero_folder *folder) {
    CS_TRY(read_first_rank(reader, folder));
    for (int rank = 0; rank < folder->ranks; rank++) {
        cs_path path;
        CS_TRY(cs_zero_optimizer_path(&path, folder, rank));
        CS_TRY(read_rank(reader, cs_zero_read_partitions, &reader->optimizer, rank, &path));
        /* The other ranks' model states are slow to parse, and add nothing else. */
        if (reader->frozen_count == 0)
            continue;
        CS_TRY(cs_zero_model_path(&path, folder, reader->outline.stage, rank));
        CS_TRY(read_rank(reader, cs_zero_read_frozen, &reader->model, rank, &path));
    }
    return CS_OK;
}

/* transformers' Trainer saves the config and tokenizer beside `latest`. */
static cs_status find_side_folder(cs_contents *contents, const char *opened) {
    cs_path config;
    CS_TRY(cs_path_join(&config, opened, CS_CONFIG_NAME));
    return cs_path_exists(config.text) ? cs_copy_string(&contents->side_folder, opened) : CS_OK;
}

cs_status cs_deepspeed_open(cs_contents *contents, const char *path, const cs_reading *reading) {
    cs_zero_folder folder;
    cs_zero_reader reader = {.catalog = &contents->catalog};
    CS_TRY(cs_zero_folder_find(&folder, path, reading->context));
    CS_TRY(find_side_folder(contents, path));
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
