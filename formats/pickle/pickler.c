/* The opcodes have the names that Python's pickletools gives them. */
#include "pickle/pickler.h"

#include "base/memory.h"

#include <string.h>

enum {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    BINPUT = 'q',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
};

/* Writes an opcode, and then the `size` low bytes of its argument. */
static void emit_with(cs_pickler *self, uint8_t opcode, uint64_t argument, size_t size) {
    cs_text_append(&self->bytes, &opcode, 1);
    cs_text_append(&self->bytes, &argument, size);
}

static void emit(cs_pickler *self, uint8_t opcode) {
    emit_with(self, opcode, 0, 0);
}

static void put_key(cs_pickler *self, const char *key) {
    if (key)
        cs_pickle_put_string(self, NULL, key);
}

void cs_pickle_begin(cs_pickler *pickler) {
    pickler->global_count = 0;
    emit_with(pickler, PROTO, 2, 1);
}

void cs_pickle_end(cs_pickler *pickler) {
    emit(pickler, STOP);
}

void cs_pickle_put_none(cs_pickler *pickler, const char *key) {
    put_key(pickler, key);
    emit(pickler, NONE);
}

void cs_pickle_put_bool(cs_pickler *pickler, const char *key, bool value) {
    put_key(pickler, key);
    emit(pickler, value ? NEWTRUE : NEWFALSE);
}

void cs_pickle_put_int(cs_pickler *pickler, const char *key, int64_t value) {
    put_key(pickler, key);
    if (value >= 0 && value <= UINT8_MAX) {
        emit_with(pickler, BININT1, (uint64_t)value, 1);
    } else if (value >= INT32_MIN && value <= INT32_MAX) {
        emit_with(pickler, BININT, (uint64_t)value, sizeof(int32_t));
    } else {
        emit_with(pickler, LONG1, sizeof value, 1);
        cs_text_append(&pickler->bytes, &value, sizeof value);
    }
}

void cs_pickle_put_real(cs_pickler *pickler, const char *key, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    put_key(pickler, key);
    emit_with(pickler, BINFLOAT, __builtin_bswap64(bits), sizeof bits);
}

void cs_pickle_put_string(cs_pickler *pickler, const char *key, const char *value) {
    put_key(pickler, key);
    emit_with(pickler, BINUNICODE, strlen(value), sizeof(uint32_t));
    cs_text_add(&pickler->bytes, value);
}

void cs_pickle_put_ints(cs_pickler *pickler, const char *key, const int64_t *values, int count) {
    cs_pickle_begin_tuple(pickler, key);
    for (int i = 0; i < count; i++)
        cs_pickle_put_int(pickler, NULL, values[i]);
    cs_pickle_end_tuple(pickler);
}

void cs_pickle_put_global(cs_pickler *pickler, const char *key, const char *name) {
    put_key(pickler, key);
    for (size_t i = 0; i < pickler->global_count; i++) {
        if (strcmp(pickler->globals[i], name) == 0) {
            emit_with(pickler, BINGET, i, 1);
            return;
        }
    }
    const char *leaf = cs_leaf_name(name);
    cs_text_printf(&pickler->bytes, "%c%.*s\n%s\n", GLOBAL, (int)(leaf - name - 1), name, leaf);
    if (pickler->global_count < CS_LENGTH(pickler->globals)) {
        emit_with(pickler, BINPUT, pickler->global_count, 1);
        pickler->globals[pickler->global_count++] = name;
    }
}

void cs_pickle_begin_dict(cs_pickler *pickler, const char *key) {
    put_key(pickler, key);
    emit(pickler, EMPTY_DICT);
    emit(pickler, MARK);
}

void cs_pickle_end_dict(cs_pickler *pickler) {
    emit(pickler, SETITEMS);
}

void cs_pickle_begin_list(cs_pickler *pickler, const char *key) {
    put_key(pickler, key);
    emit(pickler, EMPTY_LIST);
    emit(pickler, MARK);
}

void cs_pickle_end_list(cs_pickler *pickler) {
    emit(pickler, APPENDS);
}

void cs_pickle_begin_tuple(cs_pickler *pickler, const char *key) {
    put_key(pickler, key);
    emit(pickler, MARK);
}

void cs_pickle_end_tuple(cs_pickler *pickler) {
    emit(pickler, TUPLE);
}

void cs_pickle_begin_call(cs_pickler *pickler, const char *key, const char *name) {
    cs_pickle_put_global(pickler, key, name);
    emit(pickler, MARK);
}

void cs_pickle_end_call(cs_pickler *pickler) {
    emit(pickler, TUPLE);
    emit(pickler, REDUCE);
}

void cs_pickle_begin_state(cs_pickler *pickler, const char *key, const char *name) {
    cs_pickle_put_global(pickler, key, name);
    emit(pickler, EMPTY_TUPLE);
    emit(pickler, NEWOBJ);
}

void cs_pickle_end_state(cs_pickler *pickler) {
    emit(pickler, BUILD);
}

void cs_pickle_begin_object(cs_pickler *pickler, const char *key, const char *name) {
    cs_pickle_begin_state(pickler, key, name);
    cs_pickle_begin_dict(pickler, NULL);
}

void cs_pickle_end_object(cs_pickler *pickler) {
    cs_pickle_end_dict(pickler);
    cs_pickle_end_state(pickler);
}

void cs_pickle_refer(cs_pickler *pickler) {
    emit(pickler, BINPERSID);
}
