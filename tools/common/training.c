/* The options of a training run, which a plan takes too. */
#include "common/training.h"

#include <limits.h>
#include <string.h>

#define FIELD(member) offsetof(cs_train_options, member)
#define OPTIMIZER(member) offsetof(cs_optimizer_options, member)

cs_status parse_device_choice(void *field, const char *text) {
    bool is_cuda = strcmp(text, "cuda") == 0, is_named = is_cuda || strcmp(text, "cpu") == 0;
    *(device_choice *)field = (device_choice){is_named, is_cuda ? CS_CUDA : CS_CPU};
    return is_named || strcmp(text, "auto") == 0 ? CS_OK : expected("auto, cpu or cuda", text);
}

static cs_status parse_schedule(void *field, const char *text) {
    return parse_choice(field, text, (const char *[]){"constant", "linear", "cosine", NULL});
}

static cs_status parse_betas(void *field, const char *text) {
    double *betas = field;
    const char *rest = take_number(&betas[0], text);
    rest = rest && *rest == ',' ? take_number(&betas[1], rest + 1) : NULL;
    bool valid = rest && !*rest && betas[0] < 1 && betas[1] < 1;
    return valid ? CS_OK : expected("two numbers from 0 to below 1, such as 0.9,0.999", text);
}

static cs_status parse_probability(void *field, const char *text) {
    const char *rest = take_number(field, text);
    bool valid = rest && !*rest && *(double *)field < 1;
    return valid ? CS_OK : expected("a number from 0 to below 1", text);
}

static cs_status parse_kept_steps(void *field, const char *text) {
    *(int *)field = 0;
    return strcmp(text, "all") == 0 ? CS_OK : parse_int_within(field, text, 1, INT_MAX);
}

const option job_options[] = {
    {"--model", "SRC", ANY, parse_text, FIELD(model), "the checkpoint to start from"},
    {"--init", NULL, ANY, NULL, FIELD(init),
     "start from new weights; SRC may be a config.json alone"},
    {"--data", "FILE", ANY, parse_text, FIELD(data), "a .txt, .jsonl, .bin or .npy file"},
    {"--out", "RUN", ANY, parse_text, FIELD(out), "the folder for checkpoints and metrics"},
    {"--steps", "N", ANY, parse_positive_count, FIELD(steps),
     "the total, resumed steps included (default: one pass over the data)"},
    {0},
};

const option optimizer_options[] = {
    {"--lr", "X", ANY, parse_non_negative, OPTIMIZER(lr), "the peak learning rate (default 2e-5)"},
    {"--schedule", "NAME", ANY, parse_schedule, OPTIMIZER(schedule),
     "constant, linear or cosine (default)"},
    {"--warmup", "N", ANY, parse_count, OPTIMIZER(warmup), "steps of rising rate (default 0)"},
    {"--weight-decay", "X", ANY, parse_non_negative, OPTIMIZER(weight_decay),
     "on tensors of two or more dimensions (default 0)"},
    {"--betas", "A,B", ANY, parse_betas, OPTIMIZER(betas), "of AdamW (default 0.9,0.999)"},
    {"--eps", "X", ANY, parse_positive, OPTIMIZER(eps), "of AdamW (default 1e-8)"},
    {"--clip", "X", ANY, parse_non_negative, OPTIMIZER(clip),
     "the largest gradient norm (default 1); 0 is off"},
    {"--loss-scale", "X", ANY, parse_positive, OPTIMIZER(loss_scale),
     "the first scale in fp16 (default 65536)"},
    {0},
};

const option run_options[] = {
    {"--dropout", "P", ANY, parse_probability, FIELD(dropout),
     "every dropout rate (default: the config's)"},
    {"--seed", "N", ANY, parse_seed, FIELD(seed), "for the order of the data, dropout and --init"},
    {"--no-shuffle", NULL, ANY, NULL, FIELD(no_shuffle), "take the samples in order"},
    {"--shuffle", NULL, ANY, parse_off, FIELD(no_shuffle), "undo --no-shuffle in a resumed run"},
    {"--eval-data", "FILE", ANY, parse_text, FIELD(eval_data),
     "held-out data, evaluated at the start and the end; or none"},
    {"--keep-last", "N", ANY, parse_kept_steps, FIELD(keep_last),
     "keep only the newest N checkpoints, or all (default)"},
    {"--include", "GLOB", ANY, parse_list_item, FIELD(include),
     "also copy these files from beside SRC into each step; may be repeated"},
    {"--no-save", NULL, ANY, NULL, FIELD(no_save), "write no checkpoint"},
    {"--resume", "auto|DIR", ANY, parse_text, FIELD(resume),
     "go on from a step or a run, with its options; auto: from RUN"},
    {"--save-every", "N", ANY, parse_count, FIELD(save_every),
     "save every N steps, besides the last; 0 is off"},
    {"--eval-every", "N", ANY, parse_count, FIELD(eval_every),
     "also evaluate every N steps; 0 is off"},
    {0},
};
