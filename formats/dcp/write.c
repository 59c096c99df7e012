#include "dcp/write.h"

#include <string.h>

#define CLASS(name) "torch.distributed.checkpoint.metadata." name
#define USUAL_CHUNK_SIZE (32 * CS_MIB)
/* Beyond about this many, chunks grow instead, so that their list fits in memory. */
#define MANY_CHUNKS 16384
#define FILE_SIZE (4096 * CS_MIB)

typedef struct cs_dcp_chunk {
    cs_box box;
    size_t file;
    uint64_t offset, length;
} chunk;

typedef struct cs_dcp_entry {
    char *name;
    cs_names keys;
    cs_dtype dtype; /* CS_NO_DTYPE for bytes */
    cs_shape shape;
    size_t first_chunk, chunk_count;
} entry;

static cs_label file_name(size_t number) {
    return cs_label_printf("__%zu_0.distcp", number);
}

cs_status cs_dcp_begin(cs_dcp_writer *dcp, cs_store **store, const cs_catalog *catalog,
                       const char *subfolder) {
    uint64_t total = 0;
    cs_summary summary = cs_catalog_summary(catalog);
    CS_FOR_EACH_ROLE (role)
        total += summary.bytes[role];
    *dcp = (cs_dcp_writer){.catalog = catalog,
                           .chunk_size = CS_MAX(USUAL_CHUNK_SIZE, total / MANY_CHUNKS)};
    if (subfolder)
        dcp->subfolder = cs_label_printf("%s/", subfolder);
    return cs_saver_create(&dcp->saver, store, catalog);
}

static entry *last_entry(const cs_dcp_writer *dcp) {
    return &dcp->entries[dcp->entry_count - 1];
}

static cs_status add_entry(cs_dcp_writer *dcp, const char *const *keys, cs_dtype dtype,
                           cs_shape shape) {
    CS_TRY(CS_GROW(dcp->entries, dcp->entry_count));
    entry *added = &dcp->entries[dcp->entry_count++];
    *added = (entry){.dtype = dtype, .shape = shape, .first_chunk = dcp->chunk_count};
    CS_SCOPED(cs_text) name = {0};
    for (size_t i = 0; keys[i]; i++) {
        cs_text_printf(&name, "%s%s", i > 0 ? "." : "", keys[i]);
        CS_TRY(cs_names_add(&added->keys, keys[i]));
    }
    CS_TRY(cs_text_status(&name));
    return cs_copy_string(&added->name, name.data);
}

/* Each chunk is an archive of its own. */
static cs_status begin_chunk(cs_pickler **pickler, cs_dcp_writer *dcp, cs_box box) {
    if (dcp->file_count == 0 || cs_saver_file_size(dcp->saver) >= FILE_SIZE) {
        cs_label name = file_name(dcp->file_count++);
        CS_TRY(cs_saver_add_file(dcp->saver,
                                 cs_label_printf("%s%s", dcp->subfolder.text, name.text).text));
    }
    CS_TRY(CS_GROW(dcp->chunks, dcp->chunk_count));
    dcp->chunks[dcp->chunk_count++] =
        (chunk){box, dcp->file_count - 1, .offset = cs_saver_file_size(dcp->saver)};
    last_entry(dcp)->chunk_count++;
    *pickler = cs_saver_begin_archive(dcp->saver);
    return CS_OK;
}

static cs_status end_chunk(cs_dcp_writer *dcp) {
    chunk *last = &dcp->chunks[dcp->chunk_count - 1];
    CS_TRY(cs_saver_end_archive(dcp->saver));
    last->length = cs_saver_file_size(dcp->saver) - last->offset;
    return CS_OK;
}

/* The chunks follow the row-major order, so that a tile of the job is one write or two. */
cs_status cs_dcp_add_tensor(cs_dcp_writer *dcp, const char *const *keys, size_t index,
                            cs_role role) {
    const cs_tensor *tensor = &dcp->catalog->tensors[index];
    const cs_shape *shape = &tensor->shape;
    CS_TRY(add_entry(dcp, keys, tensor->dtype[role], *shape));
    int64_t count = cs_shape_count(shape), slice = count, done = 0;
    for (int d = 0; count > 0 && d < CS_MIN(dcp->stacked_dims, shape->ndim); d++)
        slice /= shape->dims[d];
    int64_t most =
        CS_MIN(slice, (int64_t)(dcp->chunk_size / cs_dtype_bytes(tensor->dtype[role], 1)));
    do {
        cs_box box = count <= most
                         ? cs_box_whole(shape)
                         : cs_leading_box(shape, (cs_range){done, CS_MIN(done + most, count)});
        CS_TRY(begin_chunk(&(cs_pickler *){NULL}, dcp, box));
        CS_TRY(cs_saver_put_tensor(dcp->saver, NULL, &(cs_saved_tensor){index, role, .box = &box}));
        CS_TRY(end_chunk(dcp));
        done += cs_box_count(&box, shape->ndim);
    } while (done < count);
    return CS_OK;
}

cs_status cs_dcp_add_alias(cs_dcp_writer *dcp, const char *const *keys) {
    entry original = *last_entry(dcp);
    CS_TRY(add_entry(dcp, keys, original.dtype, original.shape));
    last_entry(dcp)->first_chunk = original.first_chunk;
    last_entry(dcp)->chunk_count = original.chunk_count;
    return CS_OK;
}

cs_status cs_dcp_add_values(cs_dcp_writer *dcp, const char *const *keys, cs_dtype dtype,
                            const cs_shape *shape, const void *values) {
    CS_TRY(add_entry(dcp, keys, dtype, *shape));
    CS_TRY(begin_chunk(&(cs_pickler *){NULL}, dcp, cs_box_whole(shape)));
    CS_TRY(cs_saver_put_values(dcp->saver, NULL, dtype, shape, values));
    return end_chunk(dcp);
}

cs_status cs_dcp_begin_object(cs_pickler **pickler, cs_dcp_writer *dcp, const char *const *keys) {
    CS_TRY(add_entry(dcp, keys, CS_NO_DTYPE, (cs_shape){0}));
    return begin_chunk(pickler, dcp, (cs_box){0});
}

cs_status cs_dcp_end_object(cs_dcp_writer *dcp) {
    return end_chunk(dcp);
}

cs_status cs_dcp_add_int(cs_dcp_writer *dcp, const char *const *keys, int64_t value) {
    cs_pickler *pickler;
    CS_TRY(cs_dcp_begin_object(&pickler, dcp, keys));
    cs_pickle_put_int(pickler, NULL, value);
    return cs_dcp_end_object(dcp);
}

cs_status cs_dcp_add_real(cs_dcp_writer *dcp, const char *const *keys, double value) {
    cs_pickler *pickler;
    CS_TRY(cs_dcp_begin_object(&pickler, dcp, keys));
    cs_pickle_put_real(pickler, NULL, value);
    return cs_dcp_end_object(dcp);
}

cs_status cs_dcp_add_bool(cs_dcp_writer *dcp, const char *const *keys, bool value) {
    cs_pickler *pickler;
    CS_TRY(cs_dcp_begin_object(&pickler, dcp, keys));
    cs_pickle_put_bool(pickler, NULL, value);
    return cs_dcp_end_object(dcp);
}

/* ---- .metadata ---- */

static void put_properties(cs_pickler *pickler, cs_dtype dtype) {
    cs_pickle_begin_state(pickler, "properties", CLASS("TensorProperties"));
    cs_pickle_begin_tuple(pickler, NULL);
    cs_pickle_put_dtype(pickler, NULL, dtype);
    cs_pickle_begin_call(pickler, NULL, "torch.serialization._get_layout");
    cs_pickle_put_string(pickler, NULL, "torch.strided");
    cs_pickle_end_call(pickler);
    cs_pickle_put_bool(pickler, NULL, false); /* requires_grad */
    cs_pickle_begin_call(pickler, NULL, CLASS("_MEM_FORMAT_ENCODING"));
    cs_pickle_put_int(pickler, NULL, 0); /* contiguous */
    cs_pickle_end_call(pickler);
    cs_pickle_put_bool(pickler, NULL, false); /* pin_memory */
    cs_pickle_end_tuple(pickler);
    cs_pickle_end_state(pickler);
}

static void put_description(cs_pickler *pickler, const entry *its, const chunk *chunks) {
    int ndim = its->shape.ndim;
    if (its->dtype == CS_NO_DTYPE) {
        cs_pickle_begin_object(pickler, its->name, CLASS("BytesStorageMetadata"));
        cs_pickle_end_object(pickler);
        return;
    }
    cs_pickle_begin_object(pickler, its->name, CLASS("TensorStorageMetadata"));
    put_properties(pickler, its->dtype);
    cs_pickle_put_size(pickler, "size", its->shape.dims, ndim);
    cs_pickle_begin_list(pickler, "chunks");
    for (size_t i = 0; i < its->chunk_count; i++) {
        cs_pickle_begin_object(pickler, NULL, CLASS("ChunkStorageMetadata"));
        cs_pickle_put_size(pickler, "offsets", chunks[i].box.offset, ndim);
        cs_pickle_put_size(pickler, "sizes", chunks[i].box.size, ndim);
        cs_pickle_end_object(pickler);
    }
    cs_pickle_end_list(pickler);
    cs_pickle_end_object(pickler);
}

static void put_path(cs_pickler *pickler, const entry *its, const chunk *chunks) {
    (void)chunks;
    cs_pickle_begin_tuple(pickler, its->name);
    for (size_t i = 0; i < its->keys.count; i++) {
        const char *key = its->keys.items[i];
        if (i + 1 < its->keys.count && *key && key[strspn(key, "0123456789")] == '\0')
            cs_pickle_put_int(pickler, NULL, strtoll(key, NULL, 10));
        else
            cs_pickle_put_string(pickler, NULL, key);
    }
    cs_pickle_end_tuple(pickler);
}

static void put_places(cs_pickler *pickler, const entry *its, const chunk *chunks) {
    for (size_t i = 0; i < its->chunk_count; i++) {
        cs_pickle_begin_object(pickler, NULL, CLASS("MetadataIndex"));
        cs_pickle_put_string(pickler, "fqn", its->name);
        if (its->dtype != CS_NO_DTYPE) {
            cs_pickle_put_int(pickler, "index", (int64_t)i);
            cs_pickle_put_size(pickler, "offset", chunks[i].box.offset, its->shape.ndim);
        }
        cs_pickle_end_object(pickler);
        cs_pickle_begin_object(pickler, NULL,
                               "torch.distributed.checkpoint.filesystem._StorageInfo");
        cs_pickle_put_string(pickler, "relative_path", file_name(chunks[i].file).text);
        cs_pickle_put_int(pickler, "offset", (int64_t)chunks[i].offset);
        cs_pickle_put_int(pickler, "length", (int64_t)chunks[i].length);
        cs_pickle_end_object(pickler);
    }
}

static void put_dict(cs_pickler *pickler, const char *key, const cs_dcp_writer *dcp,
                     void (*put)(cs_pickler *, const entry *, const chunk *)) {
    cs_pickle_begin_dict(pickler, key);
    for (size_t i = 0; i < dcp->entry_count; i++)
        put(pickler, &dcp->entries[i], &dcp->chunks[dcp->entries[i].first_chunk]);
    cs_pickle_end_dict(pickler);
}

cs_status cs_dcp_end(cs_dcp_writer *dcp) {
    cs_pickler pickler = {0};
    cs_pickle_begin(&pickler);
    cs_pickle_begin_object(&pickler, NULL, CLASS("Metadata"));
    put_dict(&pickler, "state_dict_metadata", dcp, put_description);
    put_dict(&pickler, "planner_data", dcp, put_path);
    put_dict(&pickler, "storage_data", dcp, put_places);
    cs_pickle_put_string(&pickler, "version", "1.0.0");
    cs_pickle_end_object(&pickler);
    cs_pickle_end(&pickler);
    CS_SCOPED(cs_text) bytes = pickler.bytes;
    return cs_saver_add_text(dcp->saver, cs_label_printf("%s.metadata", dcp->subfolder.text).text,
                             &bytes);
}

void cs_dcp_writer_free(cs_dcp_writer *dcp) {
    for (size_t i = 0; i < dcp->entry_count; i++) {
        free(dcp->entries[i].name);
        cs_names_free(&dcp->entries[i].keys);
    }
    free(dcp->entries);
    free(dcp->chunks);
}
