#include "safetensors/header.h"

#include "base/memory.h"
#include "storage/file.h"

#include <inttypes.h>
#include <string.h>

/* ---- Reading ---- */

/* What people find in place of their weights. */
static const cs_impostor impostors[] = {
    {CS_SIGNATURE("PK\x03\x04"), CS_UNSUPPORTED,
     "a zip archive, as torch.save writes, not safetensors"},
    {CS_SIGNATURE("\x80\x02"), CS_UNSUPPORTED, "a Python pickle, not safetensors"},
    {CS_SIGNATURE("\x89HDF"), CS_UNSUPPORTED, "an HDF5 file, not safetensors"},
    {CS_SIGNATURE("GGUF"), CS_UNSUPPORTED,
     "a GGUF file, which is not read; use the model that it was made from"},
};

static cs_status diagnose(const char *start) {
    CS_TRY(cs_check_download(start));
    CS_TRY(cs_check_impostors(start, strlen(start), impostors, CS_LENGTH(impostors)));
    return cs_fail(CS_DAMAGED, "not a safetensors file: it does not start with a valid header");
}

static cs_status check_size(uint64_t actual, uint64_t expected) {
    if (actual < expected)
        return cs_fail(CS_DAMAGED,
                       "truncated: %" PRIu64 " of %" PRIu64 " bytes, %" PRIu64
                       " short; copy or download it again",
                       actual, expected, expected - actual);
    if (actual > expected)
        return cs_fail(CS_DAMAGED, "%" PRIu64 " stray bytes follow the last tensor",
                       actual - expected);
    return CS_OK;
}

static cs_status read_length(uint64_t *length, const char *start, size_t skip, uint64_t file_size) {
    if (file_size == 0)
        return cs_fail(CS_DAMAGED, "the file is empty; copy or download it again");
    if (skip > 0 && file_size < skip + CS_LENGTH_FIELD)
        return check_size(file_size, skip + CS_LENGTH_FIELD);
    memcpy(length, start + skip, CS_LENGTH_FIELD);
    if (*length > CS_MAX_HEADER && *length < file_size && start[skip + CS_LENGTH_FIELD] == '{')
        return cs_fail(CS_DAMAGED, CS_PAST_LIMIT("bytes of header", CS_MAX_HEADER));
    if (*length < 2 || *length > CS_MAX_HEADER)
        return diagnose(start);
    uint64_t end = skip + CS_LENGTH_FIELD + *length;
    return file_size < end ? check_size(file_size, end) : CS_OK;
}

static cs_status read_entry(cs_entry *entry, const cJSON *item) {
    const char *dtype = cs_json_string(cs_json_get(item, "dtype"));
    entry->dtype = dtype ? cs_dtype_parse(dtype) : CS_NO_DTYPE;
    if (entry->dtype == CS_NO_DTYPE)
        return cs_fail(CS_DAMAGED, "its dtype \"%s\" is unknown", dtype ? dtype : "");
    CS_TRY(cs_json_shape(cs_json_get(item, "shape"), &entry->shape));

    const cJSON *offsets = cs_json_get(item, "data_offsets");
    int64_t begin, end, count = cs_shape_count(&entry->shape);
    if (!cJSON_IsArray(offsets) || cJSON_GetArraySize(offsets) != 2 ||
        !cs_json_count(offsets->child, &begin) || !cs_json_count(offsets->child->next, &end))
        return cs_fail(CS_DAMAGED, "its data_offsets are not two sizes");
    if (!cs_dtype_fills_bytes(entry->dtype, count) ||
        end - begin != (int64_t)cs_dtype_bytes(entry->dtype, count))
        return cs_fail(CS_DAMAGED, "its data_offsets span %" PRId64 " bytes, which is not %s %s",
                       end - begin, dtype, cs_shape_label(&entry->shape).text);
    entry->offset = (uint64_t)begin;
    return cs_copy_string(&entry->name, item->string);
}

static cs_status read_metadata(cs_pairs *metadata, const cJSON *item) {
    if (!cJSON_IsObject(item) && !cJSON_IsNull(item))
        return cs_fail(CS_DAMAGED, "it is not an object");
    for (const cJSON *member = item->child; member; member = member->next) {
        if (!cJSON_IsString(member))
            return cs_fail(CS_DAMAGED, "\"%s\" is not a string", member->string);
        CS_TRY(cs_pairs_add(metadata, member->string, member->valuestring));
    }
    return CS_OK;
}

static uint64_t entry_end(const cs_entry *entry) {
    return entry->offset + cs_dtype_bytes(entry->dtype, cs_shape_count(&entry->shape));
}

static int compare_entries(const void *left, const void *right) {
    const cs_entry *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (entry_end(a) > entry_end(b)) - (entry_end(a) < entry_end(b));
}

static cs_status read_entries(cs_header *header, const cs_text *text, uint64_t file_size) {
    CS_SCOPED_JSON root = NULL;
    CS_TRY(cs_blame(cs_json_parse_object(&root, text), "its header is damaged"));
    CS_TRY(CS_NEW(header->entries, cJSON_GetArraySize(root)));
    for (const cJSON *item = root->child; item; item = item->next) {
        cs_status status = strcmp(item->string, "__metadata__") == 0
                               ? read_metadata(&header->metadata, item)
                               : read_entry(&header->entries[header->count++], item);
        CS_TRY(cs_blame(status, "%.*s", CS_MAX_NAME, item->string));
    }
    qsort(header->entries, header->count, sizeof *header->entries, compare_entries);
    uint64_t end = 0;
    for (const cs_entry *entry = header->entries; entry < header->entries + header->count;
         entry++) {
        if (entry->offset != end)
            return cs_fail(CS_DAMAGED, "%s: its data %s", entry->name,
                           entry->offset < end ? "overlaps another tensor's" : "follows a gap");
        end = entry_end(entry);
    }
    header->data_size = end;
    return header->is_compressed ? CS_OK : check_size(file_size, header->size + end);
}

cs_status cs_header_read(cs_header *header, cs_file *file) {
    *header = (cs_header){0};
    char start[64] = "";
    CS_TRY(cs_file_read(file, 0, start, CS_MIN(file->size, sizeof start - 1)));
    header->is_compressed = cs_starts_with(start, CS_CONTAINER_MAGIC);
    size_t skip = header->is_compressed ? sizeof(cs_preamble) : 0;
    uint64_t length;
    CS_TRY(cs_blame(read_length(&length, start, skip, file->size), "%s", file->path));
    header->size = skip + CS_LENGTH_FIELD + length;

    CS_SCOPED(cs_text) text = {0};
    CS_TRY(cs_text_allocate(&text, length));
    CS_TRY(cs_file_read(file, skip + CS_LENGTH_FIELD, text.data, length));
    return cs_blame(read_entries(header, &text, file->size), "%s", file->path);
}

cs_status cs_header_parse_offsets(cJSON **offsets, const cs_header *header) {
    char *text = (char *)cs_pairs_get(&header->metadata, CS_OFFSETS_KEY);
    if (!text)
        return cs_fail(CS_DAMAGED, "it has no " CS_OFFSETS_KEY " to place its pieces by");
    return cs_json_parse_object(offsets, &(cs_text){text, .length = strlen(text)});
}

void cs_header_free(cs_header *header) {
    for (size_t i = 0; i < header->count; i++)
        free(header->entries[i].name);
    free(header->entries);
    cs_pairs_free(&header->metadata);
}

/* ---- Writing ---- */

void cs_header_begin(cs_header_writer *header, bool is_compressed) {
    *header = (cs_header_writer){.is_compressed = is_compressed};
    cs_text_append(&header->json.text, &(uint64_t){0}, CS_LENGTH_FIELD);
    cs_json_begin_object(&header->json, NULL);
    cs_json_begin_object(&header->json, "__metadata__");
}

void cs_header_begin_entries(cs_header_writer *header) {
    cs_json_end_object(&header->json);
}

void cs_header_put_entry(cs_header_writer *header, const cs_tensor *tensor, cs_role role,
                         const cs_box *box) {
    cs_dtype dtype = tensor->dtype[role];
    cs_shape shape = cs_box_shape(box, tensor->shape.ndim);
    if (header->is_compressed)
        header->blocks += cs_block_count(&(cs_striping){box, &tensor->shape, dtype});
    int64_t begin = (int64_t)header->data_size;
    header->data_size += cs_dtype_bytes(dtype, cs_shape_count(&shape));
    cs_json_writer *json = &header->json;
    cs_json_begin_object(json, tensor->name);
    cs_json_put_string(json, "dtype", cs_dtype_name(dtype));
    cs_json_put_counts(json, "shape", shape.dims, shape.ndim);
    cs_json_put_counts(json, "data_offsets", (int64_t[]){begin, (int64_t)header->data_size}, 2);
    cs_json_end_object(json);
}

cs_status cs_header_create_file(cs_data_file *file, const char *path, cs_header_writer *header) {
    const size_t page = 4096; /* the data starts on one, as direct I/O likes */
    cs_json_end_object(&header->json);
    CS_SCOPED(cs_text) text = header->json.text;
    if (!header->is_compressed)
        cs_text_printf(&text, "%*s", (int)((page - text.length % page) % page), "");
    CS_TRY(cs_text_status(&text));
    uint64_t length = text.length - CS_LENGTH_FIELD;
    if (length > CS_MAX_HEADER)
        return cs_fail(CS_UNSUPPORTED, "%s: too many tensors for one safetensors header", path);
    memcpy(text.data, &length, CS_LENGTH_FIELD);
    return header->is_compressed ? cs_data_file_create_compressed(file, path, &text, header->blocks)
                                 : cs_data_file_create(file, path, &text, header->data_size);
}

cs_status cs_data_order(size_t **order, size_t *count, const cs_catalog *catalog, cs_role role) {
    static const int widths[] = {64, 32, 16, 8, 6, 4};
    CS_TRY(CS_NEW(*order, catalog->count));
    *count = 0;
    if (catalog->is_compressed) {
        for (size_t i = 0; i < catalog->count; i++)
            if (catalog->tensors[i].dtype[role] != CS_NO_DTYPE)
                (*order)[(*count)++] = i;
        return CS_OK;
    }
    for (size_t w = 0; w < CS_LENGTH(widths); w++)
        for (size_t i = 0; i < catalog->count; i++)
            if (cs_dtype_bits(catalog->tensors[i].dtype[role]) == widths[w])
                (*order)[(*count)++] = i;
    return CS_OK;
}
