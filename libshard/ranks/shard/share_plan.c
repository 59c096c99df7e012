/* Rank 0's plan, as bytes for the other ranks. They run the same program, so structs travel as
 * they are, with their strings beside them. */
#include "ranks/shard/shard.h"

#include "base/context.h"
#include "base/crc32c.h"
#include "base/memory.h"

#include <string.h>

typedef struct {
    size_t size; /* of what follows */
    size_t tensors, flows;
    uint32_t source_digest, files_digest;
    cs_init init;
    cs_read_mode mode;
    cs_budget budget;
    cs_mesh mesh;
    cs_layout_kind layout;
    cs_dtype dtype;
    bool clamp, is_excerpt, is_compressed;
    cs_config_edits config_edits;
    cs_training training;
    cs_train_state train;
} preamble;

#define SAMPLED_TENSORS 256
#define SAMPLE_SIZE 512

static cs_status add_fetched_sample(uint32_t *digest, cs_store *store, const cs_flow *flow) {
    uint64_t sample[SAMPLE_SIZE / sizeof(uint64_t)], scratch[CS_LENGTH(sample)];
    const cs_tensor *tensor = &store->catalog->tensors[flow->source_tensor];
    int64_t count = cs_shape_count(&tensor->shape);
    cs_range range = {0, CS_MIN(count, (int64_t)CS_LENGTH(sample))};
    if (count == 0)
        return CS_OK;
    CS_TRY(
        store->ops->fetch(sample, store, flow->source_tensor, flow->source_role, range, scratch));
    *digest =
        cs_crc_extend(*digest, sample, cs_dtype_bytes(tensor->dtype[flow->source_role], range.end));
    return CS_OK;
}

static cs_status add_sample(uint32_t *digest, cs_store *store, const cs_flow *flow) {
    if (store->ops->fetches && store->ops->fetches(store, flow->source_tensor, flow->source_role))
        return add_fetched_sample(digest, store, flow);
    cs_piece pieces[CS_MAX_SECTIONS];
    if (store->ops->pieces(pieces, store, flow->source_tensor, flow->source_role, 0) == 0)
        return CS_OK;
    const cs_tensor *tensor = &store->catalog->tensors[flow->source_tensor];
    uint64_t size = cs_dtype_bytes(tensor->dtype[flow->source_role],
                                   cs_box_count(&pieces[0].box, tensor->shape.ndim));
    float sample[SAMPLE_SIZE / sizeof(float)];
    size_t length = CS_MIN(size, sizeof sample);
    cs_data_file *file = pieces[0].file;
    if (store->ops->generate)
        store->ops->generate(sample, store, flow->source_tensor,
                             (cs_range){0, (int64_t)(length / sizeof *sample)});
    else
        CS_TRY(cs_data_file_peek(file, pieces[0].offset + (size - length) / 2, sample, length));
    *digest = cs_crc_extend(*digest, sample, length);
    return CS_OK;
}

/* Sums up what the plan reads, so that ranks can tell that they were given different sources.
 * Without fingerprints it has only samples of the values; see choose_readers. */
static cs_status digest_source(uint32_t *digest, const cs_shard *shard) {
    const cs_plan *plan = shard->plan;
    size_t step =
        (plan->flow_count / SAMPLED_TENSORS) | 1; /* odd, to fall on every kind in a layer */
    *digest = 0;
    if (shard->mode == CS_ROOT_READ || !plan->source)
        return CS_OK;
    for (size_t i = 0; i < plan->flow_count; i++) {
        const cs_flow *flow = &plan->flows[i];
        const cs_contents *source = &plan->source->contents;
        const cs_tensor *tensor = &source->catalog.tensors[flow->source_tensor];
        uint32_t facts[] = {tensor->dtype[flow->source_role],
                            tensor->fingerprint[flow->source_role], (uint32_t)tensor->shape.ndim};
        *digest = cs_crc_extend(*digest, facts, sizeof facts);
        *digest = cs_crc_extend(*digest, tensor->shape.dims, sizeof tensor->shape.dims);
        if (!source->catalog.has_fingerprints && i % step == 0 &&
            tensor->dtype[flow->source_role] != CS_NO_DTYPE)
            CS_TRY(add_sample(digest, source->store, flow));
    }
    return CS_OK;
}

/* Equal on ranks that see the very same files, rather than copies. */
static uint32_t digest_files(const cs_shard *shard) {
    if (shard->mode != CS_SHARED_READ || shard->source->contents.catalog.has_fingerprints)
        return 0;
    const cs_store *store = shard->source->contents.store;
    uint32_t digest = 0;
    for (size_t i = 0; i < store->file_count; i++) {
        cs_file_identity identity = cs_file_identify(&store->files[i].file);
        digest = cs_crc_extend(digest, &identity, sizeof identity);
    }
    return digest;
}

/* Copies without fingerprints could differ anywhere, and a share from each would make a model that
 * no host has. So reading stops short of the first rank that has a copy. */
static cs_status choose_readers(cs_shard *shard, const preamble *head, const char *source) {
    cs_group *group = shard->group;
    bool sees_roots_files = digest_files(shard) == head->files_digest;
    uint64_t left_out = sees_roots_files ? 0 : (uint64_t)(group->size - group->rank);
    CS_TRY(cs_group_max(group, &left_out, 1));
    shard->readers = shard->mode == CS_ROOT_READ ? 1 : group->size - (int)left_out;
    if (left_out > 0 && group->rank == 0)
        cs_note(&group->context,
                "rank %d has another copy of %s, so only the ranks before it read, and they send",
                shard->readers, source);
    return CS_OK;
}

static void put_string(cs_text *bytes, const char *string) {
    cs_text_append(bytes, string, strlen(string) + 1);
}

static void put_names(cs_text *bytes, const cs_names *names) {
    cs_text_append(bytes, &names->count, sizeof names->count);
    for (size_t i = 0; i < names->count; i++)
        put_string(bytes, names->items[i]);
}

static cs_status encode(preamble *head, cs_text *bytes, const cs_shard *shard) {
    const cs_plan *plan = shard->plan;
    const cs_catalog *target = &plan->target;
    put_string(bytes, target->stem);
    put_string(bytes, target->family ? target->family : "");
    put_names(bytes, &target->ties.keys);
    put_names(bytes, &target->ties.values);
    put_names(bytes, &target->metadata.keys);
    put_names(bytes, &target->metadata.values);
    put_names(bytes, &target->side_files);
    for (size_t i = 0; i < target->count; i++) {
        cs_text_append(bytes, &target->tensors[i], sizeof target->tensors[i]);
        put_string(bytes, target->tensors[i].name);
    }
    for (const cs_flow *flow = plan->flows; flow < plan->flows + plan->flow_count; flow++) {
        cs_text_append(bytes, flow, sizeof *flow);
        put_string(bytes, cs_plan_origin(plan, &target->tensors[flow->tensor])->name);
    }
    *head = (preamble){.size = bytes->length,
                       .tensors = target->count,
                       .flows = plan->flow_count,
                       .files_digest = digest_files(shard),
                       .init = shard->source->init,
                       .mode = shard->mode,
                       .budget = shard->budget,
                       .mesh = target->mesh,
                       .layout = target->layout,
                       .dtype = plan->dtype,
                       .clamp = plan->clamp,
                       .is_excerpt = target->is_excerpt,
                       .is_compressed = target->is_compressed,
                       .config_edits = plan->config_edits,
                       .training = plan->training,
                       .train = target->train};
    CS_TRY(digest_source(&head->source_digest, shard));
    return cs_text_status(bytes);
}

static const char *take_string(const char **next) {
    const char *string = *next;
    *next += strlen(string) + 1;
    return string;
}

static void take_struct(void *value, size_t size, const char **next) {
    memcpy(value, *next, size);
    *next += size;
}

static cs_status take_names(cs_names *names, const char **next) {
    size_t count;
    take_struct(&count, sizeof count, next);
    for (size_t i = 0; i < count; i++)
        CS_TRY(cs_names_add(names, take_string(next)));
    return CS_OK;
}

static cs_status take_catalog(cs_catalog *catalog, const preamble *head, const char **next) {
    *catalog = (cs_catalog){.mesh = head->mesh,
                            .layout = head->layout,
                            .is_excerpt = head->is_excerpt,
                            .is_compressed = head->is_compressed,
                            .train = head->train};
    catalog->stem = cs_stem_of(take_string(next));
    const cs_family *family = cs_family_find(take_string(next));
    catalog->family = family ? family->model_type : NULL;
    CS_TRY(take_names(&catalog->ties.keys, next));
    CS_TRY(take_names(&catalog->ties.values, next));
    CS_TRY(take_names(&catalog->metadata.keys, next));
    CS_TRY(take_names(&catalog->metadata.values, next));
    CS_TRY(take_names(&catalog->side_files, next));
    for (size_t i = 0; i < head->tensors; i++) {
        cs_tensor tensor;
        take_struct(&tensor, sizeof tensor, next);
        CS_TRY(cs_catalog_add(catalog, take_string(next), &tensor));
    }
    return CS_OK;
}

/* Rank 0 has settled the ties and made the notes. */
static cs_status open_source(cs_shard *shard, const char *source, const char *entry, cs_init init) {
    cs_open_options options = {.ties = CS_TIES_IGNORE, .init = init, .entry = entry};
    if (shard->mode == CS_OWN_READ)
        options.ranks = (cs_ranks){shard->group->rank, 1};
    cs_context quiet = shard->group->context;
    quiet.note = NULL;
    CS_TRY(cs_open(&shard->source, source, &options, &quiet));
    return cs_checkpoint_require_values(shard->source);
}

static cs_status decode(cs_shard *shard, const preamble *head, const char *next, const char *source,
                        const char *entry) {
    shard->mode = head->mode;
    shard->budget = head->budget;
    cs_status status =
        shard->mode == CS_ROOT_READ ? CS_OK : open_source(shard, source, entry, head->init);
    if (status != CS_OK)
        return cs_fail(status, "%s (if only rank 0 sees the source, pass --read root)",
                       cs_last_error());

    CS_TRY(CS_NEW(shard->plan, 1));
    cs_plan *plan = shard->plan;
    *plan = (cs_plan){.source = shard->source,
                      .dtype = head->dtype,
                      .clamp = head->clamp,
                      .training = head->training,
                      .config_edits = head->config_edits};
    CS_TRY(take_catalog(&plan->target, head, &next));
    CS_TRY(CS_NEW(plan->flows, head->flows));
    plan->flow_count = head->flows;
    bool found = true;
    for (cs_flow *flow = plan->flows; flow < plan->flows + plan->flow_count; flow++) {
        take_struct(flow, sizeof *flow, &next);
        const char *name = take_string(&next);
        if (plan->source)
            found &= cs_catalog_find(&plan->source->contents.catalog, name, &flow->source_tensor);
    }
    uint32_t digest = 0;
    if (found)
        CS_TRY(digest_source(&digest, shard));
    if (!found || digest != head->source_digest ||
        (shard->mode == CS_OWN_READ && !head->init.enabled && !cs_plan_keeps_layout(plan)))
        return cs_fail(CS_DAMAGED,
                       "%s is not the checkpoint that rank 0 sees; copy it again, or "
                       "pass --read root",
                       source);
    return CS_OK;
}

static cs_status share(cs_shard *shard, cs_text *bytes, const char *source, const char *entry) {
    cs_group *group = shard->group;
    bool is_root = group->rank == 0;
    preamble head = {0};
    CS_TRY(cs_group_agree(group, is_root ? encode(&head, bytes, shard) : CS_OK));
    CS_TRY(cs_group_broadcast(group, &head, sizeof head, 0));
    cs_status allocated = is_root ? CS_OK : CS_NEW(bytes->data, head.size);
    CS_TRY(cs_group_agree(group, allocated));
    CS_TRY(allocated);
    CS_TRY(cs_group_broadcast(group, bytes->data, head.size, 0));
    CS_TRY(
        cs_group_agree(group, is_root ? CS_OK : decode(shard, &head, bytes->data, source, entry)));
    return choose_readers(shard, &head, source);
}

cs_status cs_shard_share_plan(cs_shard *shard, const char *source, const char *entry) {
    cs_text bytes = {0};
    cs_status status = share(shard, &bytes, source, entry);
    cs_text_free(&bytes);
    return status;
}
