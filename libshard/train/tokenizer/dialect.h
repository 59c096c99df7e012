/* From Oniguruma's syntax to PCRE2's. */
#ifndef CS_TOKENIZER_DIALECT_H
#define CS_TOKENIZER_DIALECT_H

#include "train/tokenizer/tables.h"

/* `source` must end in a NUL, beyond its length. */
cs_status cs_translate_pattern(cs_text *out, cs_str source);

#endif
