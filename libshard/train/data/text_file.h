/* Tokenising a .txt or JSONL file on many threads. */
#ifndef CS_DATA_TEXT_FILE_H
#define CS_DATA_TEXT_FILE_H

#include "storage/file.h"
#include "train/data/spool.h"
#include "train/data/text_chunk.h"

/* Appends the file's words. Messages call it `name`. After a failure, `*need` tells whether another
 * attempt could succeed. */
cs_status cs_text_file_tokenise(cs_spool *words, cs_text_need *need, cs_file *file,
                                const char *name, const cs_text_rules *rules,
                                const cs_context *context);

#endif
