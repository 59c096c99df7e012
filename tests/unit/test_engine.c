#include "base/memory.h"
#include "ranks/shard/upload.h"
#include "stream/engine.h"
#include "support.h"

#include <sched.h>
#include <stdatomic.h>

#define ELEMENTS 10000

typedef struct {
    atomic_int visits[ELEMENTS];
    pthread_t caller;
    int64_t next_turn, fail_at;
} record;

static cs_status visit(void *state, cs_tile *tile) {
    record *self = state;
    for (int64_t i = tile->range.begin; i < tile->range.end; i++)
        self->visits[i]++;
    bool fails = tile->range.begin <= self->fail_at && self->fail_at < tile->range.end;
    return fails ? cs_fail(CS_DAMAGED, "a worker's message") : CS_OK;
}

static cs_status take_turn(void *state, cs_tile *tile) {
    record *self = state;
    cr_assert(pthread_equal(pthread_self(), self->caller));
    cr_assert_eq(tile->range.begin, self->next_turn);
    cr_assert_eq(self->visits[tile->range.begin], 1);
    self->next_turn = tile->range.end;
    return CS_OK;
}

static cs_status run(record *self, const cs_context *context) {
    self->caller = pthread_self();
    cs_tiling tiling = {.budget = {.threads = 5, .tile_size = 64}};
    assert_ok(cs_tiling_add(&tiling, 0, (cs_range){0, 333}, CS_F32, 4));
    assert_ok(cs_tiling_add(&tiling, 1, (cs_range){333, ELEMENTS}, CS_F16, 2));
    cs_status status = cs_stream(&(cs_job){.activity = "testing",
                                           .tiling = &tiling,
                                           .state = self,
                                           .work = visit,
                                           .in_turn = take_turn,
                                           .after_turn = visit},
                                 context);
    cs_tiling_free(&tiling);
    return status;
}

Test(engine, takes_each_tile_through_each_step_with_turns_in_order) {
    static record self = {.fail_at = -1};
    assert_ok(run(&self, &(cs_context){0}));
    cr_assert_eq(self.next_turn, ELEMENTS);
    for (int i = 0; i < ELEMENTS; i++)
        cr_assert_eq(self.visits[i], 2);
}

Test(engine, stops_at_a_failure_and_brings_its_message_back) {
    static record self = {.fail_at = 1000};
    assert_fails(run(&self, &(cs_context){0}), CS_DAMAGED, "a worker's message");
    cr_assert_leq(self.next_turn, 1000);
    cr_assert_eq(self.visits[ELEMENTS - 1], 0);
}

enum { SLOTS = 7, HELD = 2, TILE_SIZE = 64, TILE_LENGTH = TILE_SIZE / 4 };

typedef struct {
    int64_t slots[SLOTS][TILE_SIZE / sizeof(int64_t)];
    int64_t turns, fail_at;
    atomic_int worked;
} ring_record;

static cs_status sign_slot(void *state, cs_tile *tile) {
    ring_record *self = state;
    cr_assert_eq(tile->buffers[0], self->slots[tile->slot]);
    self->slots[tile->slot][0] = tile->range.begin / TILE_LENGTH;
    self->worked++;
    return CS_OK;
}

static cs_status check_held_slots(void *state, cs_tile *tile) {
    ring_record *self = state;
    cr_assert_eq(tile->range.begin, self->turns * TILE_LENGTH);
    while (self->worked < SLOTS - HELD) /* no worker waits for its turn */
        sched_yield();
    for (int64_t held = CS_MAX(self->turns - HELD, 0); held <= self->turns; held++)
        cr_assert_eq(self->slots[held % SLOTS][0], held);
    return self->turns++ == self->fail_at ? cs_fail(CS_SYSTEM, "a turn's message") : CS_OK;
}

static cs_status run_in_ring(ring_record *self, int threads) {
    cs_tiling tiling = {.budget = {threads, TILE_SIZE}};
    assert_ok(cs_tiling_add(&tiling, 0, (cs_range){0, ELEMENTS}, CS_F32, 4));
    cs_status status = cs_stream(&(cs_job){.activity = "testing",
                                           .tiling = &tiling,
                                           .ring = &(cs_ring){(char *)self->slots, SLOTS, HELD},
                                           .state = self,
                                           .work = sign_slot,
                                           .in_turn = check_held_slots},
                                 &(cs_context){0});
    cs_tiling_free(&tiling);
    return status;
}

Test(engine, workers_run_ahead_in_a_ring_but_spare_the_held_slots, .timeout = 60) {
    for (int threads = 1; threads <= 2 * SLOTS; threads *= 2) {
        ring_record self = {.fail_at = -1};
        assert_ok(run_in_ring(&self, threads));
        cr_assert_eq(self.turns, ELEMENTS / TILE_LENGTH);
    }
}

Test(engine, a_failed_turn_wakes_the_workers_that_wait_for_a_slot, .timeout = 60) {
    ring_record self = {.fail_at = 3};
    assert_fails(run_in_ring(&self, 2 * SLOTS), CS_SYSTEM, "a turn's message");
    cr_assert_eq(self.turns, 4);
}

static bool refuse(void *user, const char *activity, uint64_t done, uint64_t total) {
    (void)activity, (void)done;
    *(uint64_t *)user = total;
    return false;
}

Test(engine, can_be_cancelled) {
    static record self = {.fail_at = -1};
    uint64_t total = 0;
    assert_fails(run(&self, &(cs_context){.progress = refuse, .user = &total}), CS_CANCELLED,
                 "interrupted");
    cr_assert_eq(total, 333 * 4 + (ELEMENTS - 333) * 2);
    cr_assert_eq(self.next_turn, 0);
}

Test(engine, buffers_stay_within_any_budget) {
    uint64_t state = 4;
    for (int trial = 0; trial < 1000; trial++) {
        cs_context context = {.threads = 1 + (int)random_below(&state, 200)};
        context.max_memory = 4096 + (uint64_t)random_below(&state, (int64_t)1 << (12 + trial % 20));
        cs_budget budget = cs_budget_make(&context, trial % 2);
        cr_assert(budget.threads >= 1 && budget.threads <= context.threads);
        cr_assert_leq((uint64_t)(budget.threads * CS_TILE_BUFFERS + trial % 2) * budget.tile_size,
                      context.max_memory);
        for (cs_device_kind kind = CS_CPU; trial % 2 == 1 && kind <= CS_CUDA; kind++) {
            cs_load_buffers load = cs_load_buffers_of(budget, kind, 1 + trial % 3, false);
            cr_assert_gt(load.ring.slots, load.ring.held);
            cr_assert_leq(load.host_size + (kind == CS_CPU ? load.outbox_size : 0),
                          context.max_memory);
        }
    }
}
