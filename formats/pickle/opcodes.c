/* The opcodes, by the names that Python's pickletools gives them. */
#include "pickle/machine.h"

#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

#define MAX_STRING CS_MIB
#define MAX_NAME 512
#define TO_MARK UINT32_MAX

/* Each takes the `operand` of its row in the table. */
typedef cs_status action(cs_unpickler *self, uint32_t operand);

static cs_status skip(cs_unpickler *self, uint32_t size) {
    return cs_unpickler_take(self, NULL, size);
}

static cs_status check_protocol(cs_unpickler *self, uint32_t highest) {
    uint64_t protocol;
    CS_TRY(cs_unpickler_take_number(self, &protocol, 1));
    return protocol <= highest
               ? CS_OK
               : cs_fail(CS_UNSUPPORTED, "protocol %" PRIu64 " is unknown", protocol);
}

static cs_status push_empty(cs_unpickler *self, uint32_t kind) {
    return cs_unpickler_push(self, (cs_py){(uint8_t)kind, .has_pairs = kind == CS_PY_DICT});
}

static cs_status push_plain(cs_unpickler *self, uint32_t kind) {
    return cs_unpickler_push_constant(self, (cs_py){.kind = (uint8_t)kind});
}

static cs_status push_bool(cs_unpickler *self, uint32_t truth) {
    return cs_unpickler_push(self, (cs_py){CS_PY_BOOL, .integer = truth});
}

static cs_status push_unsigned(cs_unpickler *self, uint32_t size) {
    uint64_t number;
    CS_TRY(cs_unpickler_take_number(self, &number, size));
    return cs_unpickler_push_constant(self, (cs_py){CS_PY_INT, .integer = (int64_t)number});
}

static cs_status push_opaque(cs_unpickler *self, uint64_t size) {
    CS_TRY(cs_unpickler_take(self, NULL, size));
    return push_plain(self, CS_PY_OPAQUE);
}

static cs_status push_signed(cs_unpickler *self, uint32_t size) {
    uint64_t number;
    if (size > sizeof number)
        return push_opaque(self, size);
    CS_TRY(cs_unpickler_take_number(self, &number, size));
    uint64_t sign = size > 0 ? (uint64_t)1 << (8 * size - 1) : 0;
    return cs_unpickler_push_constant(
        self, (cs_py){CS_PY_INT, .integer = (int64_t)((number ^ sign) - sign)});
}

static cs_status push_long(cs_unpickler *self, uint32_t length_size) {
    uint64_t size;
    CS_TRY(cs_unpickler_take_number(self, &size, length_size));
    return push_signed(self, (uint32_t)size);
}

static cs_status push_float(cs_unpickler *self, uint32_t size) {
    uint64_t bits;
    CS_TRY(cs_unpickler_take_number(self, &bits, size));
    return cs_unpickler_push(self,
                             (cs_py){CS_PY_FLOAT, .integer = (int64_t)__builtin_bswap64(bits)});
}

static cs_status push_text(cs_unpickler *self, cs_py_kind kind, uint32_t length_size) {
    uint64_t size;
    CS_TRY(cs_unpickler_take_number(self, &size, length_size));
    if (size > MAX_STRING)
        return push_opaque(self, size);
    char *text = realloc(self->text, size + 1);
    if (!text)
        return cs_out_of_memory();
    self->text = text;
    CS_TRY(cs_unpickler_take(self, text, size));
    return cs_unpickler_push_constant(
        self, (cs_py){(uint8_t)kind, .count = (uint32_t)size, .text = text});
}

static cs_status push_string(cs_unpickler *self, uint32_t length_size) {
    return push_text(self, CS_PY_STRING, length_size);
}

static cs_status push_bytes(cs_unpickler *self, uint32_t length_size) {
    return push_text(self, CS_PY_BYTES, length_size);
}

static cs_status take_line(cs_unpickler *self, char line[MAX_NAME]) {
    for (char *at = line; at < line + MAX_NAME; at++) {
        CS_TRY(cs_unpickler_take(self, at, 1));
        if (*at == '\n') {
            *at = '\0';
            return CS_OK;
        }
    }
    return cs_fail(CS_DAMAGED, "the name of a global has no end");
}

static cs_status push_global(cs_unpickler *self, uint32_t is_on_stack) {
    char lines[2][MAX_NAME];
    const char *names[2] = {lines[0], lines[1]};
    const cs_py **parts;
    if (is_on_stack)
        CS_TRY(cs_unpickler_pop(self, &parts, 2));
    for (int i = 0; i < 2; i++) {
        if (!is_on_stack)
            CS_TRY(take_line(self, lines[i]));
        else if (!(names[i] = cs_py_string(parts[i])))
            return cs_fail(CS_DAMAGED, "the name of a global is not a string");
    }
    void *text;
    CS_TRY(cs_unpickler_allocate(self, &text, strlen(names[0]) + strlen(names[1]) + 2));
    stpcpy(stpcpy(stpcpy(text, names[0]), "."), names[1]);
    return cs_unpickler_push(self, (cs_py){CS_PY_GLOBAL, .text = text});
}

static cs_status mark(cs_unpickler *self, uint32_t limit) {
    if (self->depth == (int)limit)
        return cs_fail(CS_UNSUPPORTED, "it nests deeper than %" PRIu32 " levels", limit);
    self->marks[self->depth++] = self->stack.count;
    return CS_OK;
}

static cs_status pop(cs_unpickler *self, const cs_py ***values, uint32_t *count) {
    return *count == TO_MARK ? cs_unpickler_pop_to_mark(self, values, count)
                             : cs_unpickler_pop(self, values, *count);
}

static cs_status discard(cs_unpickler *self, uint32_t count) {
    const cs_py **values;
    return pop(self, &values, &count);
}

static cs_status push_tuple(cs_unpickler *self, uint32_t count) {
    const cs_py **values;
    CS_TRY(pop(self, &values, &count));
    return cs_unpickler_push_constant(self, (cs_py){CS_PY_LIST, .count = count, .items = values});
}

static cs_status fill(cs_unpickler *self, uint32_t count, bool with_pairs) {
    const cs_py **values;
    cs_py *target;
    CS_TRY(pop(self, &values, &count));
    CS_TRY(cs_unpickler_top(self, &target));
    if (target->kind == CS_PY_CALL && target->count == 0)
        target->has_pairs = with_pairs;
    bool fits =
        target->kind == CS_PY_CALL || target->kind == (with_pairs ? CS_PY_DICT : CS_PY_LIST);
    if (!fits || target->is_shared || target->has_pairs != with_pairs ||
        (with_pairs && count % 2 != 0))
        return cs_fail(CS_DAMAGED, "it adds the wrong items to %s", cs_py_label(target).text);
    return cs_unpickler_append(self, target, values, count);
}

static cs_status add_items(cs_unpickler *self, uint32_t count) {
    return fill(self, count, false);
}

static cs_status add_pairs(cs_unpickler *self, uint32_t count) {
    return fill(self, count, true);
}

/* Python 2 passes an OrderedDict its entries as a list of pairs. */
static cs_status push_dict(cs_unpickler *self, const cs_py *pairs) {
    cs_py dict = {CS_PY_DICT, .has_pairs = true};
    for (size_t i = 0; i < 2 * cs_py_length(pairs); i++) {
        const cs_py *item = cs_py_item(cs_py_item(pairs, i / 2), i % 2);
        if (!item)
            return cs_fail(CS_DAMAGED, "an entry of a dict is not a pair");
        CS_TRY(cs_unpickler_append(self, &dict, &item, 1));
    }
    return cs_unpickler_push(self, dict);
}

static cs_status push_call(cs_unpickler *self, uint32_t operands) {
    const cs_py **values;
    CS_TRY(cs_unpickler_pop(self, &values, operands));
    if (values[1]->kind != CS_PY_LIST)
        return cs_fail(CS_DAMAGED, "the arguments of a call are not a tuple");
    cs_py call = {CS_PY_CALL, .callable = values[0], .arguments = values[1]};
    if (cs_py_calls(&call, "collections.OrderedDict") ||
        cs_py_calls(&call, "collections.defaultdict"))
        return push_dict(self, cs_py_argument(&call, 0));
    return cs_py_calls(&call, "torch.Size") ? cs_unpickler_push_constant(self, call)
                                            : cs_unpickler_push(self, call);
}

static cs_status set_state(cs_unpickler *self, uint32_t operands) {
    const cs_py **state;
    cs_py *target;
    CS_TRY(cs_unpickler_pop(self, &state, operands));
    CS_TRY(cs_unpickler_top(self, &target));
    if (target->kind == CS_PY_CALL && !target->is_shared)
        target->state = state[0];
    return CS_OK;
}

static cs_status push_reference(cs_unpickler *self, uint32_t operands) {
    const cs_py **id;
    cs_py *reference;
    CS_TRY(cs_unpickler_pop(self, &id, operands));
    CS_TRY(cs_unpickler_push(self, (cs_py){CS_PY_REFERENCE, .arguments = id[0]}));
    CS_TRY(cs_unpickler_top(self, &reference));
    self->pickle->references.kind = CS_PY_LIST;
    return cs_unpickler_append(self, &self->pickle->references, &(const cs_py *){reference}, 1);
}

/* Python numbers the memo's entries in order, from 0, or from 1 in Python 2's cPickle. */
static cs_status remember(cs_unpickler *self, uint32_t index_size) {
    uint64_t index = self->memo.count;
    cs_py *top;
    if (index_size > 0)
        CS_TRY(cs_unpickler_take_number(self, &index, index_size));
    CS_TRY(cs_unpickler_top(self, &top));
    if (index > self->memo.count + 1)
        return cs_fail(CS_DAMAGED, "its memo skips to entry %" PRIu64, index);
    while (self->memo.count <= index)
        CS_TRY(cs_unpickler_store(self, &self->memo, NULL));
    self->memo.items[index] = top;
    return CS_OK;
}

static cs_status recall(cs_unpickler *self, uint32_t index_size) {
    uint64_t index;
    CS_TRY(cs_unpickler_take_number(self, &index, index_size));
    if (index >= self->memo.count || !self->memo.items[index])
        return cs_fail(CS_DAMAGED, "its memo has no entry %" PRIu64, index);
    return cs_unpickler_store(self, &self->stack, self->memo.items[index]);
}

static const struct {
    action *act;
    uint32_t operand;
} opcodes[256] = {
    [0x80] = {check_protocol, 5},        /* PROTO */
    [0x95] = {skip, 8},                  /* FRAME */
    ['N'] = {push_plain, CS_PY_NONE},    /* NONE */
    [0x88] = {push_bool, true},          /* NEWTRUE */
    [0x89] = {push_bool, false},         /* NEWFALSE */
    ['K'] = {push_unsigned, 1},          /* BININT1 */
    ['M'] = {push_unsigned, 2},          /* BININT2 */
    ['J'] = {push_signed, 4},            /* BININT */
    [0x8a] = {push_long, 1},             /* LONG1 */
    [0x8b] = {push_long, 4},             /* LONG4 */
    ['G'] = {push_float, 8},             /* BINFLOAT */
    ['U'] = {push_string, 1},            /* SHORT_BINSTRING */
    ['T'] = {push_string, 4},            /* BINSTRING */
    [0x8c] = {push_string, 1},           /* SHORT_BINUNICODE */
    ['X'] = {push_string, 4},            /* BINUNICODE */
    [0x8d] = {push_string, 8},           /* BINUNICODE8 */
    ['C'] = {push_bytes, 1},             /* SHORT_BINBYTES */
    ['B'] = {push_bytes, 4},             /* BINBYTES */
    [0x8e] = {push_bytes, 8},            /* BINBYTES8 */
    [0x96] = {push_bytes, 8},            /* BYTEARRAY8 */
    [']'] = {push_empty, CS_PY_LIST},    /* EMPTY_LIST */
    [')'] = {push_tuple, 0},             /* EMPTY_TUPLE */
    [0x8f] = {push_empty, CS_PY_LIST},   /* EMPTY_SET */
    ['}'] = {push_empty, CS_PY_DICT},    /* EMPTY_DICT */
    ['('] = {mark, CS_PICKLE_MAX_DEPTH}, /* MARK */
    ['0'] = {discard, 1},                /* POP */
    ['1'] = {discard, TO_MARK},          /* POP_MARK */
    [0x85] = {push_tuple, 1},            /* TUPLE1 */
    [0x86] = {push_tuple, 2},            /* TUPLE2 */
    [0x87] = {push_tuple, 3},            /* TUPLE3 */
    ['t'] = {push_tuple, TO_MARK},       /* TUPLE */
    [0x91] = {push_tuple, TO_MARK},      /* FROZENSET */
    ['a'] = {add_items, 1},              /* APPEND */
    ['e'] = {add_items, TO_MARK},        /* APPENDS */
    [0x90] = {add_items, TO_MARK},       /* ADDITEMS */
    ['s'] = {add_pairs, 2},              /* SETITEM */
    ['u'] = {add_pairs, TO_MARK},        /* SETITEMS */
    ['c'] = {push_global, false},        /* GLOBAL */
    [0x93] = {push_global, true},        /* STACK_GLOBAL */
    ['R'] = {push_call, 2},              /* REDUCE */
    [0x81] = {push_call, 2},             /* NEWOBJ */
    [0x92] = {push_call, 3},             /* NEWOBJ_EX, less its keywords */
    ['b'] = {set_state, 1},              /* BUILD */
    ['Q'] = {push_reference, 1},         /* BINPERSID */
    ['q'] = {remember, 1},               /* BINPUT */
    ['r'] = {remember, 4},               /* LONG_BINPUT */
    [0x94] = {remember, 0},              /* MEMOIZE */
    ['h'] = {recall, 1},                 /* BINGET */
    ['j'] = {recall, 4},                 /* LONG_BINGET */
};

static cs_status run(cs_unpickler *self, cs_py **root) {
    for (;;) {
        unsigned char code;
        CS_TRY(cs_unpickler_take(self, &code, 1));
        if (code == '.') /* STOP */
            return cs_unpickler_top(self, root);
        if (!opcodes[code].act)
            return cs_fail(CS_DAMAGED, "0x%02x is not an opcode that protocols 2 to 5 write", code);
        CS_TRY(opcodes[code].act(self, opcodes[code].operand));
    }
}

cs_status cs_pickle_read(const cs_py **root, cs_pickle *pickle, cs_file *file, uint64_t *offset,
                         uint64_t end) {
    cs_unpickler self = {pickle, file, .begin = *offset, .offset = *offset,
                         .end = CS_MAX(end, *offset)};
    cs_py *top = NULL;
    cs_status status = cs_unpickler_start(&self);
    if (status == CS_OK)
        status = run(&self, &top);
    cs_unpickler_free(&self);
    *root = top;
    *offset = self.offset;
    return cs_blame(status, "the pickle cannot be read at byte %" PRIu64, self.offset);
}
