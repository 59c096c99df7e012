/* The checks of processes that read one checkpoint together. tensor/deferred.h has the method. */
#include "base/memory.h"
#include "source/checkpoint.h"

#include <string.h>

/* Goes through a checkpoint's files, which have the same numbers in every process. */
typedef struct walk walk;
struct walk {
    cs_status (*visit)(walk *self, cs_data_file *file);
    cs_partial_checksum *items;
    size_t capacity, used;
    uint32_t number;
};

static cs_status walk_files(walk *self, const cs_store *store) {
    if (!store)
        return CS_OK;
    const cs_store *base = cs_store_base(store);
    for (size_t i = 0; i < base->file_count; i++, self->number++)
        CS_TRY(self->visit(self, &base->files[i]));
    for (; store; store = store->inner)
        for (size_t i = 0; i < store->other_count; i++)
            CS_TRY(walk_files(self, store->others[i]));
    return CS_OK;
}

/* A compressed file's blocks are small, and are checked as they are decoded. */
static cs_status defer(walk *self, cs_data_file *file) {
    (void)self;
    file->deferred.is_on = !file->container && (file->checksums || file->members.count > 0);
    return CS_OK;
}

void cs_checks_defer(cs_checkpoint *checkpoint) {
    (void)walk_files(&(walk){.visit = defer}, checkpoint->contents.store);
}

static cs_status export(walk *self, cs_data_file *file) {
    for (size_t i = 0; i < file->deferred.count; i++) {
        if (!cs_deferred_is_useful(file, i) || self->used++ >= self->capacity)
            continue;
        self->items[self->used - 1] = file->deferred.reads[i];
        self->items[self->used - 1].file = self->number;
    }
    return CS_OK;
}

size_t cs_checks_export(cs_partial_checksum *out, size_t capacity,
                        const cs_checkpoint *checkpoint) {
    walk self = {export, out, .capacity = capacity};
    (void)walk_files(&self, checkpoint->contents.store);
    return self.used;
}

static cs_status complete(walk *self, cs_data_file *file) {
    size_t first = self->used;
    while (self->used < self->capacity && self->items[self->used].file == self->number)
        self->used++;
    return cs_deferred_complete(file, self->items + first, self->used - first);
}

cs_status cs_checks_complete(cs_checkpoint *checkpoint, const cs_partial_checksum *pooled,
                             size_t count) {
    walk self = {complete, .capacity = count};
    CS_TRY(CS_NEW(self.items, count));
    if (count > 0)
        memcpy(self.items, pooled, count * sizeof *pooled);
    cs_partial_checksums_sort(self.items, count);
    cs_status status = walk_files(&self, checkpoint->contents.store);
    free(self.items);
    return status;
}
