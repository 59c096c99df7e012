#include "train/options.h"

#include "base/memory.h"
#include "models/inventory.h"
#include "train/resume.h"

#include <inttypes.h>
#include <math.h>

#define USUAL_LENGTH 512
#define MOST_CHECKPOINTS 100000 /* that are counted, so that their bytes cannot overflow */
#define MAX_BATCH_TOKENS ((int64_t)1 << 30)

cs_train_options cs_train_defaults(void) {
    return (cs_train_options){
        .strategy = {.zero_stage = 3, .micro_batch = 1},
        .optimizer = {.lr = 2e-5,
                      .betas = {0.9, 0.999},
                      .eps = 1e-8,
                      .clip = 1,
                      .schedule = CS_COSINE,
                      .loss_scale = 65536},
        .dropout = -1,
    };
}

static cs_status require(bool holds, const char *rule) {
    return holds ? CS_OK : cs_fail(CS_INVALID, "%s", rule);
}

static bool is_fraction(double value) {
    return value >= 0 && value < 1;
}

static bool is_amount(double value) {
    return value >= 0 && isfinite(value);
}

static cs_status check_strategy(const cs_strategy *strategy) {
    cs_dtype precision = strategy->precision;
    CS_TRY(require(strategy->zero_stage >= 0 && strategy->zero_stage <= 3, "--zero is 0 to 3"));
    CS_TRY(require(precision == CS_NO_DTYPE || precision == CS_F32 || precision == CS_BF16 ||
                       precision == CS_F16,
                   "--precision is fp32, bf16 or fp16"));
    CS_TRY(require(strategy->zero_stage > 0 || strategy->offload == CS_OFFLOAD_NONE,
                   "--offload moves shards, and --zero 0 has none; use stage 1, 2 or 3"));
    return require(strategy->micro_batch >= 1 && strategy->global_batch >= 0 &&
                       strategy->seq_len >= 0,
                   "--global-batch, --micro-batch and --seq-len are at least 1");
}

cs_status cs_train_check_options(const cs_train_options *options) {
    const cs_optimizer_options *optimizer = &options->optimizer;
    CS_TRY(require(options->model || options->resume, "give a model with --model"));
    CS_TRY(require(options->data || options->resume, "give the training data with --data"));
    CS_TRY(require(options->out, "give the run's folder with --out"));
    CS_TRY(cs_path_check_local(options->out));
    if (options->strategy.offload_dir)
        CS_TRY(cs_path_check_local(options->strategy.offload_dir));
    CS_TRY(check_strategy(&options->strategy));
    CS_TRY(require(is_amount(optimizer->lr) && is_amount(optimizer->weight_decay) &&
                       is_amount(optimizer->clip),
                   "--lr, --weight-decay and --clip are finite and not negative"));
    CS_TRY(require(is_amount(optimizer->eps) && (float)optimizer->eps > 0, "--eps is above 0"));
    CS_TRY(require(is_fraction(optimizer->betas[0]) && is_fraction(optimizer->betas[1]),
                   "--betas are from 0 up to, but not, 1"));
    CS_TRY(require(is_amount(optimizer->loss_scale) && optimizer->loss_scale >= 1,
                   "--loss-scale is at least 1"));
    CS_TRY(require(optimizer->schedule <= CS_COSINE && options->strategy.offload <= CS_OFFLOAD_AUTO,
                   "--schedule or --offload is unknown"));
    CS_TRY(require((float)options->dropout < 1, "--dropout is below 1"));
    return require(options->steps >= 0 && optimizer->warmup >= 0 && options->keep_last >= 0,
                   "--steps, --warmup and --keep-last are not negative");
}

int64_t cs_checkpoints_at_once(const cs_train_options *options) {
    if (options->no_save || options->save_every <= 0)
        return !options->no_save;
    int64_t saves = options->steps > 0 ? (options->steps - 1) / options->save_every + 1 : 0;
    int64_t before_pruning = (int64_t)options->keep_last + 1;
    if (saves == 0)
        return before_pruning;
    return CS_MIN(options->keep_last > 0 ? CS_MIN(saves, before_pruning) : saves, MOST_CHECKPOINTS);
}

cs_status cs_train_mesh(cs_mesh *mesh, const cs_train_options *options) {
    CS_TRY(cs_train_check_options(options));
    cs_mesh given = options->strategy.mesh;
    if (given.dp != 0 || given.tp != 0)
        return cs_mesh_make(mesh, given.dp, given.tp);
    cs_origin origin;
    CS_TRY(cs_origin_find(&origin, options, NULL));
    cs_checkpoint *source;
    CS_TRY(cs_origin_open(&source, &origin, NULL));
    *mesh = source->contents.catalog.mesh;
    cs_close(source);
    return CS_OK;
}

cs_status cs_train_read_model(cs_network *network, const cs_checkpoint *source) {
    const char *path = source->contents.path,
               *config = source->contents.store ? cs_side_files_config(&source->side_files) : path;
    const cs_catalog *catalog = &source->contents.catalog;
    if (!config)
        return cs_fail(CS_INVALID,
                       "%s: training needs the model's %s beside its weights, or with --resume in "
                       "the folder given as --model",
                       path, CS_CONFIG_NAME);
    network->model = source->model;
    CS_TRY(cs_architecture_read(&network->architecture, &network->model, config));
    CS_TRY(cs_inventory_check(catalog, &network->model, path, NULL));
    for (const cs_tensor *tensor = catalog->tensors; tensor < catalog->tensors + catalog->count;
         tensor++) {
        int64_t layer;
        if (cs_inventory_match(&network->model, tensor->name, &layer) &&
            !cs_dtype_is_castable(tensor->dtype[CS_WORKING]))
            return cs_fail(CS_UNSUPPORTED, "%s: %s is in %s, which cannot be trained", path,
                           tensor->name, cs_dtype_name(tensor->dtype[CS_WORKING]));
    }
    if (network->architecture.rope.kind == CS_NO_ROPE && network->architecture.length < 1)
        return cs_fail(CS_DAMAGED, "%s: it does not give the number of positions", config);
    return CS_OK;
}

bool cs_strategy_yield_batch(cs_strategy *strategy, const cs_train_state *saved) {
    int64_t batch = strategy->global_batch, dp = strategy->mesh.dp;
    if (!saved || batch != saved->global_batch || !cs_run_record_get(&saved->run, CS_DEFAULT_BATCH))
        return batch == 0;
    if (batch % dp != 0 || batch / dp % CS_MAX(strategy->micro_batch, 1) != 0)
        strategy->global_batch = 0;
    return true;
}

cs_status cs_strategy_settle(cs_strategy *strategy, const cs_network *network) {
    const cs_architecture *architecture = &network->architecture;
    CS_TRY(check_strategy(strategy));
    if (strategy->seq_len == 0)
        strategy->seq_len = CS_MIN(architecture->length, USUAL_LENGTH);
    if (architecture->rope.kind == CS_NO_ROPE && strategy->seq_len > architecture->length)
        return cs_fail(CS_INVALID,
                       "--seq-len %" PRId64 " is more than the model's %" PRId64 " positions",
                       strategy->seq_len, architecture->length);
    int64_t most = MAX_BATCH_TOKENS / strategy->seq_len;
    if (strategy->global_batch > most || strategy->micro_batch > most / strategy->mesh.dp)
        return cs_fail(CS_INVALID, "a batch can have at most %s tokens",
                       cs_count_label(MAX_BATCH_TOKENS).text);
    int64_t grain = strategy->micro_batch * strategy->mesh.dp;
    if (strategy->global_batch == 0)
        strategy->global_batch = grain;
    if (strategy->global_batch % grain != 0)
        return cs_fail(CS_INVALID,
                       "--global-batch %" PRId64 " does not divide over the mesh %s with "
                       "--micro-batch %" PRId64 "; use a multiple of %" PRId64 ", such as %" PRId64,
                       strategy->global_batch, cs_mesh_label(strategy->mesh).text,
                       strategy->micro_batch, grain,
                       CS_CEIL_DIV(strategy->global_batch, grain) * grain);
    return CS_OK;
}
