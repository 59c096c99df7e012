#include "sharded/sharded.h"

#include <math.h>

static void write_record(cs_json_writer *manifest, const cs_run_record *record) {
    cs_json_begin_object(manifest, "run");
    for (const char *key = NULL; (key = cs_run_record_next(record, key));)
        cs_json_put_string(manifest, key, cs_run_record_get(record, key));
    cs_json_end_object(manifest);
}

static bool read_record(cs_run_record *record, const cJSON *run) {
    if (!cJSON_IsObject(run))
        return run == NULL;
    for (const cJSON *entry = run->child; entry; entry = entry->next)
        if (!cJSON_IsString(entry) ||
            cs_run_record_add(record, entry->string, entry->valuestring) != CS_OK)
            return false;
    return true;
}

void cs_train_state_write(cs_json_writer *manifest, const cs_train_state *state) {
    if (!state->present)
        return;
    cs_json_begin_object(manifest, "train");
    cs_json_put_count(manifest, "step", (uint64_t)state->step);
    cs_json_put_count(manifest, "updates", (uint64_t)state->updates);
    if (state->adam_lead != 0)
        cs_json_put_count(manifest, "adam_step", (uint64_t)(state->updates + state->adam_lead));
    cs_json_put_real(manifest, "loss_scale", state->loss_scale);
    cs_json_put_count(manifest, "clean_steps", (uint64_t)state->clean_steps);
    cs_json_put_count(manifest, "samples", (uint64_t)state->samples);
    cs_json_put_hex(manifest, "data", state->data);
    cs_json_put_hex(manifest, "order", state->order);
    cs_json_put_count(manifest, "global_batch", (uint64_t)state->global_batch);
    cs_json_put_real(manifest, "lr", state->lr);
    if (state->run.length > 0)
        write_record(manifest, &state->run);
    cs_json_end_object(manifest);
}

static bool read_adam_lead(cs_train_state *state, const cJSON *train) {
    const cJSON *given = cs_json_get(train, "adam_step");
    int64_t adam_step = state->updates;
    if (given && !cs_json_count(given, &adam_step))
        return false;
    state->adam_lead = adam_step - state->updates;
    return true;
}

bool cs_train_state_read(cs_train_state *state, const cJSON *manifest) {
    const cJSON *train = cs_json_get(manifest, "train");
    *state = (cs_train_state){.present = train != NULL};
    if (!train)
        return true;
    state->loss_scale = cJSON_GetNumberValue(cs_json_get(train, "loss_scale"));
    state->lr = cJSON_GetNumberValue(cs_json_get(train, "lr"));
    return isfinite(state->loss_scale) && state->loss_scale >= 0 && isfinite(state->lr) &&
           cs_json_count(cs_json_get(train, "global_batch"), &state->global_batch) &&
           cs_json_count(cs_json_get(train, "step"), &state->step) &&
           cs_json_count(cs_json_get(train, "updates"), &state->updates) &&
           read_adam_lead(state, train) &&
           cs_json_count(cs_json_get(train, "clean_steps"), &state->clean_steps) &&
           cs_json_count(cs_json_get(train, "samples"), &state->samples) &&
           cs_json_hex(cs_json_get(train, "data"), &state->data) &&
           cs_json_hex(cs_json_get(train, "order"), &state->order) &&
           read_record(&state->run, cs_json_get(train, "run"));
}
