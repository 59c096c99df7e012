/* The header of a safetensors file, which a compressed file has too. */
#ifndef CS_FORMATS_SAFETENSORS_HEADER_H
#define CS_FORMATS_SAFETENSORS_HEADER_H

#include "base/json_read.h"
#include "base/json_write.h"
#include "folder/names.h"
#include "tensor/store.h"

#define CS_LENGTH_FIELD 8

/* Keys of __metadata__ that mark a file of pieces: PyTorch's, and ours. */
#define CS_OFFSETS_KEY "DCP_SHARDING_INFO"
#define CS_SHARD_KEY "coloshard"

typedef struct {
    char *name;
    cs_dtype dtype;
    cs_shape shape;
    uint64_t offset; /* after the header */
} cs_entry;

typedef struct {
    uint64_t size; /* with its length field, and a compressed file's preamble */
    uint64_t data_size;
    bool is_compressed;
    cs_entry *entries;
    size_t count; /* in the order of their data */
    cs_pairs metadata;
} cs_header;

/* Reads and validates: the entries tile the rest of a plain file exactly. If it is something
 * else, the message says what. The caller frees `header` even after a failure. */
cs_status cs_header_read(cs_header *header, cs_file *file);
/* The JSON under CS_OFFSETS_KEY. */
cs_status cs_header_parse_offsets(cJSON **offsets, const cs_header *header);
void cs_header_free(cs_header *header);

/* Writing: begin, put the members of __metadata__, begin the entries, put each in the order of its
 * data, then create the file, which frees the writer. */
typedef struct {
    cs_json_writer json;
    bool is_compressed;
    uint64_t data_size, blocks;
} cs_header_writer;

void cs_header_begin(cs_header_writer *header, bool is_compressed);
void cs_header_begin_entries(cs_header_writer *header);
void cs_header_put_entry(cs_header_writer *header, const cs_tensor *tensor, cs_role role,
                         const cs_box *box);
cs_status cs_header_create_file(cs_data_file *file, const char *path, cs_header_writer *header);

/* The indices of the tensors that have `role`, in the order of their data: widest dtype first,
 * which keeps every tensor aligned, and then by name; if compressed, by name alone. The caller
 * frees `*order`. */
cs_status cs_data_order(size_t **order, size_t *count, const cs_catalog *catalog, cs_role role);

#endif
