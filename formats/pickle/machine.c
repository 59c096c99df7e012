#include "pickle/machine.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <isa-l/crc.h>
#include <string.h>

#define BLOCK_SIZE (16 * CS_KIB)
#define MAX_ITEMS ((uint32_t)1 << 30)
/* A distributed checkpoint's metadata repeats the same names, sizes and offsets for every rank or
 * tensor. Sharing them is what keeps its values within a few times the size of its file. */
#define BYTES_PER_SLOT 32
#define MAX_SLOTS ((size_t)1 << 20)
#define PROBES 8

typedef struct cs_pickle_block {
    struct cs_pickle_block *next;
    size_t used, size;
    char data[];
} block;

void cs_pickle_free(cs_pickle *pickle) {
    for (block *next; pickle->blocks; pickle->blocks = next) {
        next = pickle->blocks->next;
        free(pickle->blocks);
    }
    *pickle = (cs_pickle){0};
}

cs_status cs_unpickler_start(cs_unpickler *self) {
    self->slots = PROBES;
    while (self->slots < CS_MIN((self->end - self->begin) / BYTES_PER_SLOT, MAX_SLOTS))
        self->slots *= 2;
    self->constants = (const cs_py **)calloc(self->slots, sizeof(cs_py *));
    return self->constants ? CS_OK : cs_out_of_memory();
}

void cs_unpickler_free(cs_unpickler *self) {
    free((void *)self->stack.items);
    free((void *)self->memo.items);
    free((void *)self->constants);
    free(self->text);
}

cs_status cs_unpickler_take(cs_unpickler *self, void *data, uint64_t size) {
    if (size > self->end - self->offset)
        return cs_fail(CS_DAMAGED, "it is cut short");
    uint64_t stop = self->offset + size;
    for (char *to = data; to && self->offset < stop;) {
        if (self->offset >= self->buffer_end) {
            size_t length = CS_MIN(sizeof self->buffer, self->end - self->offset);
            CS_TRY(cs_file_read(self->file, self->offset, self->buffer, length));
            self->buffer_begin = self->offset;
            self->buffer_end = self->offset + length;
        }
        size_t step = CS_MIN(stop, self->buffer_end) - self->offset;
        memcpy(to, self->buffer + (self->offset - self->buffer_begin), step);
        to += step;
        self->offset += step;
    }
    self->offset = stop;
    return CS_OK;
}

cs_status cs_unpickler_take_number(cs_unpickler *self, uint64_t *number, size_t size) {
    *number = 0;
    return cs_unpickler_take(self, number, size);
}

static cs_status charge(cs_unpickler *self, uint64_t size) {
    uint64_t limit =
        CS_MAX(CS_MAX_PICKLE_MEMORY, CS_MAX_PICKLE_GROWTH * (self->offset - self->begin));
    self->pickle->memory += size;
    if (self->pickle->memory > limit)
        return cs_fail(CS_UNSUPPORTED, "its values take more than %s", cs_size_label(limit).text);
    return CS_OK;
}

cs_status cs_unpickler_allocate(cs_unpickler *self, void **memory, size_t size) {
    cs_pickle *pickle = self->pickle;
    size = CS_CEIL_DIV(size, sizeof(uint64_t)) * sizeof(uint64_t);
    if (!pickle->blocks || size > pickle->blocks->size - pickle->blocks->used) {
        size_t room = CS_MAX(size, BLOCK_SIZE);
        CS_TRY(charge(self, room));
        block *fresh = calloc(1, sizeof *fresh + room);
        if (!fresh)
            return cs_out_of_memory();
        *fresh = (block){.next = pickle->blocks, .size = room};
        pickle->blocks = fresh;
    }
    *memory = pickle->blocks->data + pickle->blocks->used;
    pickle->blocks->used += size;
    return CS_OK;
}

/* A list only grows, so its room is always the least power of two that holds it. */
static uint64_t room_for(uint64_t count) {
    return count <= 1 ? count : (uint64_t)1 << (64 - __builtin_clzll(count - 1));
}

cs_status cs_unpickler_append(cs_unpickler *self, cs_py *list, const cs_py **items,
                              uint32_t count) {
    uint64_t total = (uint64_t)list->count + count;
    if (total > MAX_ITEMS)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("items", MAX_ITEMS));
    if (total > room_for(list->count)) {
        void *larger;
        CS_TRY(cs_unpickler_allocate(self, &larger, room_for(total) * sizeof(cs_py *)));
        if (list->count > 0)
            memcpy(larger, (const void *)list->items, list->count * sizeof(cs_py *));
        list->items = (const cs_py **)larger;
    }
    for (uint32_t i = 0; i < count; i++)
        list->items[list->count++] = items[i];
    return CS_OK;
}

cs_status cs_unpickler_store(cs_unpickler *self, cs_py_array *array, const cs_py *item) {
    if (array->count == array->capacity) {
        if (array->count == MAX_ITEMS)
            return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("items", MAX_ITEMS));
        uint32_t capacity = CS_MAX(2 * array->count, 64);
        CS_TRY(charge(self, (capacity - array->count) * sizeof(cs_py *)));
        void *larger = realloc((void *)array->items, capacity * sizeof(cs_py *));
        if (!larger)
            return cs_out_of_memory();
        *array = (cs_py_array){(const cs_py **)larger, array->count, capacity};
    }
    array->items[array->count++] = item;
    return CS_OK;
}

cs_status cs_unpickler_push(cs_unpickler *self, cs_py value) {
    void *copy;
    CS_TRY(cs_unpickler_allocate(self, &copy, sizeof value));
    memcpy(copy, &value, sizeof value);
    return cs_unpickler_store(self, &self->stack, copy);
}

typedef struct {
    const void *data;
    size_t size;
} bytes;

/* What tells constants of one kind apart. Parts count by their address, since equal ones are
 * mostly shared already. */
static bytes content_of(const cs_py *value) {
    switch (value->kind) {
    case CS_PY_STRING:
    case CS_PY_BYTES: return (bytes){value->text, value->count};
    case CS_PY_LIST: return (bytes){(const void *)value->items, value->count * sizeof(cs_py *)};
    case CS_PY_CALL: return (bytes){(const void *)&value->callable, 2 * sizeof(cs_py *)};
    default: return (bytes){&value->integer, sizeof value->integer};
    }
}

/* The slot that has an equal value, or else an empty one, or else one to take over. */
static const cs_py **find_slot(bool *is_equal, const cs_unpickler *self, const cs_py *value) {
    bytes own = content_of(value);
    size_t first = own.size > 0 ? crc32_gzip_refl(value->kind, own.data, own.size) : value->kind;
    *is_equal = false;
    for (size_t i = 0; i < PROBES; i++) {
        const cs_py **slot = &self->constants[(first + i) & (self->slots - 1)];
        if (!*slot)
            return slot;
        bytes other = content_of(*slot);
        *is_equal = (*slot)->kind == value->kind && other.size == own.size &&
                    (own.size == 0 || memcmp(other.data, own.data, own.size) == 0);
        if (*is_equal)
            return slot;
    }
    return &self->constants[first & (self->slots - 1)];
}

cs_status cs_unpickler_push_constant(cs_unpickler *self, cs_py value) {
    bool is_equal, is_text = value.kind == CS_PY_STRING || value.kind == CS_PY_BYTES;
    const cs_py **slot = find_slot(&is_equal, self, &value);
    if (is_equal)
        return cs_unpickler_store(self, &self->stack, *slot);
    if (is_text || value.kind == CS_PY_LIST) {
        bytes content = content_of(&value);
        void *copy;
        CS_TRY(cs_unpickler_allocate(self, &copy, content.size + is_text));
        if (content.size > 0)
            memcpy(copy, content.data, content.size);
        if (is_text)
            value.text = copy;
        else
            value.items = (const cs_py **)copy;
    }
    value.is_shared = true;
    CS_TRY(cs_unpickler_push(self, value));
    *slot = self->stack.items[self->stack.count - 1];
    return CS_OK;
}

cs_status cs_unpickler_pop(cs_unpickler *self, const cs_py ***values, uint32_t count) {
    uint32_t floor = self->depth > 0 ? self->marks[self->depth - 1] : 0;
    if (self->stack.count - floor < count)
        return cs_fail(CS_DAMAGED, "an opcode lacks its operands");
    self->stack.count -= count;
    *values = count > 0 ? self->stack.items + self->stack.count : NULL;
    return CS_OK;
}

cs_status cs_unpickler_pop_to_mark(cs_unpickler *self, const cs_py ***values, uint32_t *count) {
    if (self->depth == 0)
        return cs_fail(CS_DAMAGED, "an opcode lacks its mark");
    *count = self->stack.count - self->marks[--self->depth];
    return cs_unpickler_pop(self, values, *count);
}

cs_status cs_unpickler_top(cs_unpickler *self, cs_py **top) {
    const cs_py **values;
    CS_TRY(cs_unpickler_pop(self, &values, 1));
    self->stack.count++;
    *top = (cs_py *)values[0];
    return CS_OK;
}
