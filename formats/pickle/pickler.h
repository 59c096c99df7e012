/* Writes a Python pickle of protocol 2, value by value, as json_write.h writes JSON. A `key` is for
 * an entry of a dict, and is NULL anywhere else. For a key that is no string, put the key and then
 * the value, both with NULL. */
#ifndef CS_FORMATS_PICKLER_H
#define CS_FORMATS_PICKLER_H

#include "base/text.h"

/* Starts zeroed. Ask cs_text_status before using `bytes`, and free them after. */
typedef struct {
    cs_text bytes;
    const char *globals[32]; /* the first few, which are in the memo and so are spelled once */
    size_t global_count;
} cs_pickler;

/* One value goes between these two. */
void cs_pickle_begin(cs_pickler *pickler);
void cs_pickle_end(cs_pickler *pickler);

void cs_pickle_put_none(cs_pickler *pickler, const char *key);
void cs_pickle_put_bool(cs_pickler *pickler, const char *key, bool value);
void cs_pickle_put_int(cs_pickler *pickler, const char *key, int64_t value);
void cs_pickle_put_real(cs_pickler *pickler, const char *key, double value);
void cs_pickle_put_string(cs_pickler *pickler, const char *key, const char *value);
/* A tuple of ints. */
void cs_pickle_put_ints(cs_pickler *pickler, const char *key, const int64_t *values, int count);
/* Here and below, `name` is "module.name", and lasts until the pickle ends. */
void cs_pickle_put_global(cs_pickler *pickler, const char *key, const char *name);

void cs_pickle_begin_dict(cs_pickler *pickler, const char *key);
void cs_pickle_end_dict(cs_pickler *pickler);
void cs_pickle_begin_list(cs_pickler *pickler, const char *key);
void cs_pickle_end_list(cs_pickler *pickler);
void cs_pickle_begin_tuple(cs_pickler *pickler, const char *key);
void cs_pickle_end_tuple(cs_pickler *pickler);
/* The values in between are the arguments. */
void cs_pickle_begin_call(cs_pickler *pickler, const char *key, const char *name);
void cs_pickle_end_call(cs_pickler *pickler);
/* An instance of a class. The entries in between are its attributes. */
void cs_pickle_begin_object(cs_pickler *pickler, const char *key, const char *name);
void cs_pickle_end_object(cs_pickler *pickler);
/* Likewise for a class with __setstate__, which gets the one value in between. */
void cs_pickle_begin_state(cs_pickler *pickler, const char *key, const char *name);
void cs_pickle_end_state(cs_pickler *pickler);
/* Makes the last value a persistent id. */
void cs_pickle_refer(cs_pickler *pickler);

#endif
