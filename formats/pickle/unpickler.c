/* The unpickler. A pickle is a program for a stack machine: opcodes push values, build containers
 * from those above a mark, and keep values in a memo to refer to them again. This runs it within a
 * bound on memory, taking values from an arena that is freed with the pickle. */
#include "pickle/pickle.h"

#include "base/input_limits.h"
#include "base/memory.h"

#include <inttypes.h>
#include <isa-l/crc.h>
#include <string.h>

#define MAX_DEPTH 1024

typedef struct {
    const cs_py **items;
    uint32_t count, capacity;
} value_array;

typedef struct {
    cs_pickle *pickle;
    cs_file *file;
    uint64_t begin, offset, end; /* of the input, and of its next byte */
    uint64_t buffer_begin, buffer_end;
    unsigned char buffer[16384];
    char *text; /* of the last string */

    value_array stack, memo;
    const cs_py **constants; /* a hash table of recent values that cannot change */
    size_t slots;            /* a power of two */
    uint32_t marks[MAX_DEPTH];
    int depth;
} unpickler;

#define BLOCK_SIZE (16 * CS_KIB)
#define SHORT_LIST 8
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

/* With NULL `data`, skips the bytes. */
static cs_status take(unpickler *self, void *data, uint64_t size) {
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

/* An unsigned little-endian number. */
static cs_status take_number(unpickler *self, uint64_t *number, size_t size) {
    *number = 0;
    return take(self, number, size);
}

static cs_status charge(unpickler *self, uint64_t size) {
    uint64_t limit =
        CS_MAX(CS_MAX_PICKLE_MEMORY, CS_MAX_PICKLE_GROWTH * (self->offset - self->begin));
    self->pickle->memory += size;
    if (self->pickle->memory > limit)
        return cs_fail(CS_UNSUPPORTED, "its values take more than %s", cs_size_label(limit).text);
    return CS_OK;
}

/* Zeroed, and freed with the pickle. */
static cs_status allocate(unpickler *self, void **memory, size_t size) {
    cs_pickle *pickle = self->pickle;
    size = CS_CEIL_DIV(size, sizeof(uint64_t)) * sizeof(uint64_t);
    if (!pickle->blocks || size > pickle->blocks->size - pickle->blocks->used) {
        size_t room = CS_MAX(size, BLOCK_SIZE);
        CS_TRY(charge(self, room));
        /* The extra bytes let a dict at the block's end be copied like any other value. */
        block *fresh = calloc(1, sizeof *fresh + room + sizeof(cs_py));
        if (!fresh)
            return cs_out_of_memory();
        *fresh = (block){.next = pickle->blocks, .size = room};
        pickle->blocks = fresh;
    }
    *memory = pickle->blocks->data + pickle->blocks->used;
    pickle->blocks->used += size;
    return CS_OK;
}

/* A list only grows, so its room follows from its count. A short one, such as an object's
 * attributes, has none to spare, and a long one has the next power of two. */
static uint64_t room_for(uint64_t count) {
    return count <= SHORT_LIST ? count : (uint64_t)1 << (64 - __builtin_clzll(count - 1));
}

static cs_status append(unpickler *self, cs_py *list, const cs_py **items, uint32_t count) {
    uint64_t total = (uint64_t)list->count + count;
    if (total > MAX_ITEMS)
        return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("items", MAX_ITEMS));
    if (total > room_for(list->count)) {
        void *larger;
        CS_TRY(allocate(self, &larger, room_for(total) * sizeof(cs_py *)));
        if (list->count > 0)
            memcpy(larger, (const void *)list->items, list->count * sizeof(cs_py *));
        list->items = (const cs_py **)larger;
    }
    for (uint32_t i = 0; i < count; i++)
        list->items[list->count++] = items[i];
    return CS_OK;
}

/* To the stack or the memo. */
static cs_status store(unpickler *self, value_array *array, const cs_py *item) {
    if (array->count == array->capacity) {
        if (array->count == MAX_ITEMS)
            return cs_fail(CS_UNSUPPORTED, CS_PAST_LIMIT("items", MAX_ITEMS));
        uint32_t capacity = CS_MAX(2 * array->count, 64);
        CS_TRY(charge(self, (capacity - array->count) * sizeof(cs_py *)));
        void *larger = realloc((void *)array->items, capacity * sizeof(cs_py *));
        if (!larger)
            return cs_out_of_memory();
        *array = (value_array){(const cs_py **)larger, array->count, capacity};
    }
    array->items[array->count++] = item;
    return CS_OK;
}

/* Pushes a new copy of `value`. Every object has a dict, so those go without the union. */
static cs_status push(unpickler *self, cs_py value) {
    void *copy;
    size_t size = value.kind == CS_PY_DICT ? offsetof(cs_py, integer) : sizeof value;
    CS_TRY(allocate(self, &copy, size));
    memcpy(copy, &value, size);
    return store(self, &self->stack, copy);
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
static const cs_py **find_slot(bool *is_equal, const unpickler *self, const cs_py *value) {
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

/* Pushes a value that cannot change: a number, a string, a tuple, or a call that makes such. An
 * equal one is used again if it is remembered; otherwise the text or items are copied too. */
static cs_status push_constant(unpickler *self, cs_py value) {
    bool is_equal, is_text = value.kind == CS_PY_STRING || value.kind == CS_PY_BYTES;
    const cs_py **slot = find_slot(&is_equal, self, &value);
    if (is_equal)
        return store(self, &self->stack, *slot);
    if (is_text || value.kind == CS_PY_LIST) {
        bytes content = content_of(&value);
        void *copy;
        CS_TRY(allocate(self, &copy, content.size + is_text));
        if (content.size > 0)
            memcpy(copy, content.data, content.size);
        if (is_text)
            value.text = copy;
        else
            value.items = (const cs_py **)copy;
    }
    value.is_shared = true;
    CS_TRY(push(self, value));
    *slot = self->stack.items[self->stack.count - 1];
    return CS_OK;
}

/* The values stay valid until the next push. */
static cs_status pop(unpickler *self, const cs_py ***values, uint32_t count) {
    uint32_t floor = self->depth > 0 ? self->marks[self->depth - 1] : 0;
    if (self->stack.count - floor < count)
        return cs_fail(CS_DAMAGED, "an opcode lacks its operands");
    self->stack.count -= count;
    *values = count > 0 ? self->stack.items + self->stack.count : NULL;
    return CS_OK;
}

static cs_status peek(unpickler *self, cs_py **top) {
    const cs_py **values;
    CS_TRY(pop(self, &values, 1));
    self->stack.count++;
    *top = (cs_py *)values[0];
    return CS_OK;
}

/* ---- The opcodes, by the names that Python's pickletools gives them ---- */

#define MAX_STRING CS_MIB
#define MAX_NAME 512
#define TO_MARK UINT32_MAX

/* Each takes the `operand` of its row in the table. */
typedef cs_status action(unpickler *self, uint32_t operand);

static cs_status skip(unpickler *self, uint32_t size) {
    return take(self, NULL, size);
}

static cs_status check_protocol(unpickler *self, uint32_t highest) {
    uint64_t protocol;
    CS_TRY(take_number(self, &protocol, 1));
    return protocol <= highest
               ? CS_OK
               : cs_fail(CS_UNSUPPORTED, "protocol %" PRIu64 " is unknown", protocol);
}

static cs_status push_empty(unpickler *self, uint32_t kind) {
    return push(self, (cs_py){(uint8_t)kind, .has_pairs = kind == CS_PY_DICT});
}

static cs_status push_plain(unpickler *self, uint32_t kind) {
    return push_constant(self, (cs_py){.kind = (uint8_t)kind});
}

static cs_status push_bool(unpickler *self, uint32_t truth) {
    return push(self, (cs_py){CS_PY_BOOL, .integer = truth});
}

static cs_status push_unsigned(unpickler *self, uint32_t size) {
    uint64_t number;
    CS_TRY(take_number(self, &number, size));
    return push_constant(self, (cs_py){CS_PY_INT, .integer = (int64_t)number});
}

static cs_status push_opaque(unpickler *self, uint64_t size) {
    CS_TRY(take(self, NULL, size));
    return push_plain(self, CS_PY_OPAQUE);
}

static cs_status push_signed(unpickler *self, uint32_t size) {
    uint64_t number;
    if (size > sizeof number)
        return push_opaque(self, size);
    CS_TRY(take_number(self, &number, size));
    uint64_t sign = size > 0 ? (uint64_t)1 << (8 * size - 1) : 0;
    return push_constant(self, (cs_py){CS_PY_INT, .integer = (int64_t)((number ^ sign) - sign)});
}

static cs_status push_long(unpickler *self, uint32_t length_size) {
    uint64_t size;
    CS_TRY(take_number(self, &size, length_size));
    return push_signed(self, (uint32_t)size);
}

static cs_status push_float(unpickler *self, uint32_t size) {
    uint64_t bits;
    CS_TRY(take_number(self, &bits, size));
    return push(self, (cs_py){CS_PY_FLOAT, .integer = (int64_t)__builtin_bswap64(bits)});
}

static cs_status push_text(unpickler *self, cs_py_kind kind, uint32_t length_size) {
    uint64_t size;
    CS_TRY(take_number(self, &size, length_size));
    if (size > MAX_STRING)
        return push_opaque(self, size);
    char *text = realloc(self->text, size + 1);
    if (!text)
        return cs_out_of_memory();
    self->text = text;
    CS_TRY(take(self, text, size));
    return push_constant(self, (cs_py){(uint8_t)kind, .count = (uint32_t)size, .text = text});
}

static cs_status push_string(unpickler *self, uint32_t length_size) {
    return push_text(self, CS_PY_STRING, length_size);
}

static cs_status push_bytes(unpickler *self, uint32_t length_size) {
    return push_text(self, CS_PY_BYTES, length_size);
}

static cs_status take_line(unpickler *self, char line[MAX_NAME]) {
    for (char *at = line; at < line + MAX_NAME; at++) {
        CS_TRY(take(self, at, 1));
        if (*at == '\n') {
            *at = '\0';
            return CS_OK;
        }
    }
    return cs_fail(CS_DAMAGED, "the name of a global has no end");
}

static cs_status push_global(unpickler *self, uint32_t is_on_stack) {
    char lines[2][MAX_NAME];
    const char *names[2] = {lines[0], lines[1]};
    const cs_py **parts;
    if (is_on_stack)
        CS_TRY(pop(self, &parts, 2));
    for (int i = 0; i < 2; i++) {
        if (!is_on_stack)
            CS_TRY(take_line(self, lines[i]));
        else if (!(names[i] = cs_py_string(parts[i])))
            return cs_fail(CS_DAMAGED, "the name of a global is not a string");
    }
    void *text;
    CS_TRY(allocate(self, &text, strlen(names[0]) + strlen(names[1]) + 2));
    stpcpy(stpcpy(stpcpy(text, names[0]), "."), names[1]);
    return push(self, (cs_py){CS_PY_GLOBAL, .text = text});
}

static cs_status mark(unpickler *self, uint32_t limit) {
    if (self->depth == (int)limit)
        return cs_fail(CS_UNSUPPORTED, "it nests deeper than %" PRIu32 " levels", limit);
    self->marks[self->depth++] = self->stack.count;
    return CS_OK;
}

/* A count of TO_MARK becomes the number of values above the last mark. */
static cs_status pop_items(unpickler *self, const cs_py ***values, uint32_t *count) {
    if (*count == TO_MARK && self->depth == 0)
        return cs_fail(CS_DAMAGED, "an opcode lacks its mark");
    if (*count == TO_MARK)
        *count = self->stack.count - self->marks[--self->depth];
    return pop(self, values, *count);
}

static cs_status discard(unpickler *self, uint32_t count) {
    const cs_py **values;
    return pop_items(self, &values, &count);
}

static cs_status push_tuple(unpickler *self, uint32_t count) {
    const cs_py **values;
    CS_TRY(pop_items(self, &values, &count));
    return push_constant(self, (cs_py){CS_PY_LIST, .count = count, .items = values});
}

static cs_status fill(unpickler *self, uint32_t count, bool with_pairs) {
    const cs_py **values;
    cs_py *target;
    CS_TRY(pop_items(self, &values, &count));
    CS_TRY(peek(self, &target));
    if (target->kind == CS_PY_CALL && target->count == 0)
        target->has_pairs = with_pairs;
    bool fits =
        target->kind == CS_PY_CALL || target->kind == (with_pairs ? CS_PY_DICT : CS_PY_LIST);
    if (!fits || target->is_shared || target->has_pairs != with_pairs ||
        (with_pairs && count % 2 != 0))
        return cs_fail(CS_DAMAGED, "it adds the wrong items to %s", cs_py_label(target).text);
    return append(self, target, values, count);
}

static cs_status add_items(unpickler *self, uint32_t count) {
    return fill(self, count, false);
}

static cs_status add_pairs(unpickler *self, uint32_t count) {
    return fill(self, count, true);
}

/* Python 2 passes an OrderedDict its entries as a list of pairs. */
static cs_status push_dict(unpickler *self, const cs_py *pairs) {
    cs_py dict = {CS_PY_DICT, .has_pairs = true};
    for (size_t i = 0; i < 2 * cs_py_length(pairs); i++) {
        const cs_py *item = cs_py_item(cs_py_item(pairs, i / 2), i % 2);
        if (!item)
            return cs_fail(CS_DAMAGED, "an entry of a dict is not a pair");
        CS_TRY(append(self, &dict, &item, 1));
    }
    return push(self, dict);
}

static cs_status push_call(unpickler *self, uint32_t has_keywords) {
    const cs_py **values;
    CS_TRY(pop(self, &values, has_keywords ? 3 : 2));
    if (values[1]->kind != CS_PY_LIST)
        return cs_fail(CS_DAMAGED, "the arguments of a call are not a tuple");
    cs_py call = {CS_PY_CALL, .callable = values[0], .arguments = values[1]};
    if (cs_py_calls(&call, "collections.OrderedDict") ||
        cs_py_calls(&call, "collections.defaultdict"))
        return push_dict(self, cs_py_argument(&call, 0));
    return cs_py_calls(&call, "torch.Size") ? push_constant(self, call) : push(self, call);
}

static cs_status set_state(unpickler *self, uint32_t unused) {
    (void)unused;
    const cs_py **state;
    cs_py *target;
    CS_TRY(pop(self, &state, 1));
    CS_TRY(peek(self, &target));
    if (target->kind == CS_PY_CALL && !target->is_shared)
        target->state = state[0];
    return CS_OK;
}

static cs_status push_reference(unpickler *self, uint32_t unused) {
    (void)unused;
    const cs_py **id;
    cs_py *reference;
    CS_TRY(pop(self, &id, 1));
    CS_TRY(push(self, (cs_py){CS_PY_REFERENCE, .arguments = id[0]}));
    CS_TRY(peek(self, &reference));
    self->pickle->references.kind = CS_PY_LIST;
    return append(self, &self->pickle->references, &(const cs_py *){reference}, 1);
}

/* Python numbers the memo's entries in order, from 0, or from 1 in Python 2's cPickle. */
static cs_status remember(unpickler *self, uint32_t index_size) {
    uint64_t index = self->memo.count;
    cs_py *top;
    if (index_size > 0)
        CS_TRY(take_number(self, &index, index_size));
    CS_TRY(peek(self, &top));
    if (index > self->memo.count + 1)
        return cs_fail(CS_DAMAGED, "its memo skips to entry %" PRIu64, index);
    while (self->memo.count <= index)
        CS_TRY(store(self, &self->memo, NULL));
    self->memo.items[index] = top;
    return CS_OK;
}

static cs_status recall(unpickler *self, uint32_t index_size) {
    uint64_t index;
    CS_TRY(take_number(self, &index, index_size));
    if (index >= self->memo.count || !self->memo.items[index])
        return cs_fail(CS_DAMAGED, "its memo has no entry %" PRIu64, index);
    return store(self, &self->stack, self->memo.items[index]);
}

static const struct {
    action *act;
    uint32_t operand;
} opcodes[256] = {
    [0x80] = {check_protocol, 5},      /* PROTO */
    [0x95] = {skip, 8},                /* FRAME */
    ['N'] = {push_plain, CS_PY_NONE},  /* NONE */
    [0x88] = {push_bool, true},        /* NEWTRUE */
    [0x89] = {push_bool, false},       /* NEWFALSE */
    ['K'] = {push_unsigned, 1},        /* BININT1 */
    ['M'] = {push_unsigned, 2},        /* BININT2 */
    ['J'] = {push_signed, 4},          /* BININT */
    [0x8a] = {push_long, 1},           /* LONG1 */
    [0x8b] = {push_long, 4},           /* LONG4 */
    ['G'] = {push_float, 8},           /* BINFLOAT */
    ['U'] = {push_string, 1},          /* SHORT_BINSTRING */
    ['T'] = {push_string, 4},          /* BINSTRING */
    [0x8c] = {push_string, 1},         /* SHORT_BINUNICODE */
    ['X'] = {push_string, 4},          /* BINUNICODE */
    [0x8d] = {push_string, 8},         /* BINUNICODE8 */
    ['C'] = {push_bytes, 1},           /* SHORT_BINBYTES */
    ['B'] = {push_bytes, 4},           /* BINBYTES */
    [0x8e] = {push_bytes, 8},          /* BINBYTES8 */
    [0x96] = {push_bytes, 8},          /* BYTEARRAY8 */
    [']'] = {push_empty, CS_PY_LIST},  /* EMPTY_LIST */
    [')'] = {push_tuple, 0},           /* EMPTY_TUPLE */
    [0x8f] = {push_empty, CS_PY_LIST}, /* EMPTY_SET */
    ['}'] = {push_empty, CS_PY_DICT},  /* EMPTY_DICT */
    ['('] = {mark, MAX_DEPTH},         /* MARK */
    ['0'] = {discard, 1},              /* POP */
    ['1'] = {discard, TO_MARK},        /* POP_MARK */
    [0x85] = {push_tuple, 1},          /* TUPLE1 */
    [0x86] = {push_tuple, 2},          /* TUPLE2 */
    [0x87] = {push_tuple, 3},          /* TUPLE3 */
    ['t'] = {push_tuple, TO_MARK},     /* TUPLE */
    [0x91] = {push_tuple, TO_MARK},    /* FROZENSET */
    ['a'] = {add_items, 1},            /* APPEND */
    ['e'] = {add_items, TO_MARK},      /* APPENDS */
    [0x90] = {add_items, TO_MARK},     /* ADDITEMS */
    ['s'] = {add_pairs, 2},            /* SETITEM */
    ['u'] = {add_pairs, TO_MARK},      /* SETITEMS */
    ['c'] = {push_global, false},      /* GLOBAL */
    [0x93] = {push_global, true},      /* STACK_GLOBAL */
    ['R'] = {push_call, false},        /* REDUCE */
    [0x81] = {push_call, false},       /* NEWOBJ */
    [0x92] = {push_call, true},        /* NEWOBJ_EX, less its keywords */
    ['b'] = {set_state, 0},            /* BUILD */
    ['Q'] = {push_reference, 0},       /* BINPERSID */
    ['q'] = {remember, 1},             /* BINPUT */
    ['r'] = {remember, 4},             /* LONG_BINPUT */
    [0x94] = {remember, 0},            /* MEMOIZE */
    ['h'] = {recall, 1},               /* BINGET */
    ['j'] = {recall, 4},               /* LONG_BINGET */
};

static cs_status run(unpickler *self, cs_py **root) {
    for (;;) {
        unsigned char code = 0;
        CS_TRY(take(self, &code, 1));
        if (code == '.') /* STOP */
            return peek(self, root);
        if (!opcodes[code].act)
            return cs_fail(CS_DAMAGED, "0x%02x is not an opcode that protocols 2 to 5 write", code);
        CS_TRY(opcodes[code].act(self, opcodes[code].operand));
    }
}

cs_status cs_pickle_read(const cs_py **root, cs_pickle *pickle, cs_file *file, uint64_t *offset,
                         uint64_t end) {
    unpickler self = {
        pickle,         file, .begin = *offset, .offset = *offset, .end = CS_MAX(end, *offset),
        .slots = PROBES};
    cs_py *top = NULL;
    while (self.slots < CS_MIN((self.end - self.begin) / BYTES_PER_SLOT, MAX_SLOTS))
        self.slots *= 2;
    self.constants = (const cs_py **)calloc(self.slots, sizeof(cs_py *));
    if (!self.constants)
        return cs_out_of_memory();
    cs_status status = run(&self, &top);
    free((void *)self.stack.items);
    free((void *)self.memo.items);
    free((void *)self.constants);
    free(self.text);
    *root = top;
    *offset = self.offset;
    return cs_blame(status, "the pickle cannot be read at byte %" PRIu64, self.offset);
}
