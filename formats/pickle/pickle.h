/* Python pickles of protocols 2 to 5, read as data. Nothing is imported or called: a global is its
 * name, and a call is a node that keeps its arguments and state for whoever knows their meaning.
 *
 * Values form a graph that may share nodes and have cycles, so a walk must bound its own depth. */
#ifndef CS_FORMATS_PICKLE_H
#define CS_FORMATS_PICKLE_H

#include "storage/file.h"

typedef enum {
    CS_PY_NONE,
    CS_PY_BOOL,      /* integer */
    CS_PY_INT,       /* integer */
    CS_PY_FLOAT,     /* real */
    CS_PY_STRING,    /* text, of `count` bytes and a NUL */
    CS_PY_BYTES,     /* likewise */
    CS_PY_LIST,      /* items; also a tuple or a set */
    CS_PY_DICT,      /* items: key, value, key, value...; also an OrderedDict or a defaultdict */
    CS_PY_GLOBAL,    /* text: "module.name" */
    CS_PY_CALL,      /* callable, arguments, state; items if it was filled like a list or a dict */
    CS_PY_REFERENCE, /* arguments: a persistent id */
    CS_PY_OPAQUE,    /* not kept: an integer beyond 64 bits, or a string beyond 1 MiB */
} cs_py_kind;

typedef struct cs_py cs_py;
struct cs_py {
    uint8_t kind;   /* a cs_py_kind */
    bool has_pairs; /* the items are keys and values, so `count` is twice the entries */
    bool is_shared; /* it stands for every equal value, so it must not change */
    uint32_t count;
    const cs_py **items;
    union { /* only the members that its kind lists may be read */
        int64_t integer;
        double real;
        const char *text;
        struct {
            const cs_py *callable, *arguments, *state; /* state may be NULL */
        };
    };
};

/* Owns every value that was read into it. Starts zeroed. */
typedef struct {
    struct cs_pickle_block *blocks;
    uint64_t memory;
    cs_py references; /* a list of each CS_PY_REFERENCE */
} cs_pickle;

/* Reads the pickle that starts at `*offset` and stops before `end`, and moves `*offset` past it.
 * The message of a failure does not name the file. */
cs_status cs_pickle_read(const cs_py **root, cs_pickle *pickle, cs_file *file, uint64_t *offset,
                         uint64_t end);
void cs_pickle_free(cs_pickle *pickle);

/* ---- Looking at values. Each takes NULL or any kind, and answers NULL, 0 or false. ---- */

/* A dict's entry or an object's attribute. Linear in the number of entries. */
const cs_py *cs_py_get(const cs_py *value, const char *key);
/* A dict's entries, in order. */
size_t cs_py_entries(const cs_py *dict);
const cs_py *cs_py_key(const cs_py *dict, size_t index);
const cs_py *cs_py_value(const cs_py *dict, size_t index);
/* The items of a list, a tuple, a set or a torch.Size. */
size_t cs_py_length(const cs_py *list);
const cs_py *cs_py_item(const cs_py *list, size_t index);

/* The name of the global that a call calls, such as "torch.Size". */
const char *cs_py_callee(const cs_py *call);
bool cs_py_calls(const cs_py *call, const char *name);
const cs_py *cs_py_argument(const cs_py *call, size_t index);

/* NULL too for a string that holds a NUL. */
const char *cs_py_string(const cs_py *value);
bool cs_py_integer(const cs_py *value, int64_t *integer); /* an int or a bool */
bool cs_py_number(const cs_py *value, double *number);    /* those or a float */
/* A list of at most CS_MAX_DIMS integers that are not negative, such as offsets or strides. */
bool cs_py_sizes(const cs_py *list, cs_shape *sizes);
/* Likewise, with a product small enough to count in bits. */
bool cs_py_shape(const cs_py *list, cs_shape *shape);
cs_status cs_py_refuse_shape(void);
/* For messages: "a list", "a call of os.system, which is never run". */
cs_label cs_py_label(const cs_py *value);

#endif
