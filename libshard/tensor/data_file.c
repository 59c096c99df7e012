#include "tensor/data_file.h"

#include "base/crc32c.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

#define REMEDY "the file is damaged or from another checkpoint, so restore it from a copy"

static uint64_t data_size_of(const cs_data_file *file) {
    return file->file.size - file->header_size;
}

static uint64_t block_length(const cs_data_file *file, uint64_t block) {
    return CS_MIN(CS_BLOCK_SIZE, data_size_of(file) - block * CS_BLOCK_SIZE);
}

uint64_t cs_data_file_blocks(const cs_data_file *file) {
    return CS_CEIL_DIV(data_size_of(file), CS_BLOCK_SIZE);
}

cs_status cs_data_file_keep_checksums(cs_data_file *file) {
    CS_TRY(CS_NEW(file->tallies, cs_data_file_blocks(file)));
    return CS_NEW(file->checksums, cs_data_file_blocks(file));
}

/* Nobody can open an unfinished object, and its first part would wait in memory until the end. */
static size_t bytes_held_back(const cs_data_file *file) {
    return cs_path_is_local(file->file.path) ? sizeof file->opening : 0;
}

cs_status cs_data_file_create(cs_data_file *file, const char *path, const cs_text *header,
                              uint64_t data_size) {
    file->header_size = header->length;
    file->header_checksum = cs_crc32c(header->data, header->length);
    assert(header->length >= sizeof file->opening);
    memcpy(file->opening, header->data, sizeof file->opening);
    CS_TRY(cs_file_take_over(&file->file, path, header->length + data_size));
    size_t held = bytes_held_back(file);
    return cs_file_write(&file->file, held, header->data + held, header->length - held);
}

cs_status cs_data_file_create_compressed(cs_data_file *file, const char *path,
                                         const cs_text *header, uint64_t blocks) {
    file->header_size = sizeof(cs_preamble) + header->length;
    return cs_container_create(&file->container, &file->file, path, header, blocks);
}

cs_status cs_data_file_open_compressed(cs_data_file *file, uint64_t data_size) {
    CS_TRY(cs_container_open(&file->container, &file->file, file->header_size, data_size));
    file->header_checksum = file->container->head_checksum;
    return CS_OK;
}

cs_status cs_data_file_sync(cs_data_file *file) {
    if (file->container) {
        CS_TRY(cs_container_finish(file->container, &file->file));
        file->header_checksum = file->container->head_checksum;
    } else if (file->header_size > 0) {
        CS_TRY(cs_file_write(&file->file, 0, file->opening, bytes_held_back(file)));
    }
    return cs_file_sync(&file->file);
}

void cs_data_file_close(cs_data_file *file) {
    cs_container_free(file->container);
    cs_file_close(&file->file);
    free(file->checksums);
    free(file->tallies);
    free(file->deferred.reads);
    cs_members_free(&file->members);
    *file = (cs_data_file){0};
}

static void complete_block(cs_data_file *file, uint64_t block, uint32_t checksum) {
    if (file->file.writable) {
        file->checksums[block] = checksum;
    } else if (file->checksums[block] != checksum) {
        file->a_bad_block = file->header_size + block * CS_BLOCK_SIZE;
        file->bad_blocks++;
    }
}

static void tally(cs_data_file *file, uint64_t offset, const char *data, size_t size) {
    while (file->checksums && size > 0) {
        uint64_t block = offset / CS_BLOCK_SIZE, length = block_length(file, block);
        uint64_t room = length - offset % CS_BLOCK_SIZE, step = CS_MIN(size, room);
        cs_block_tally *sum = &file->tallies[block];
        sum->remainder ^= cs_crc_part(data, step, room - step);
        if (atomic_fetch_add(&sum->bytes, (uint32_t)step) + step == length)
            complete_block(file, block, cs_crc_finish(sum->remainder, length));
        offset += step;
        data += step;
        size -= step;
    }
}

cs_status cs_data_file_read(cs_data_file *file, uint64_t offset, void *data, size_t size,
                            cs_check check) {
    cs_bad_blocks bad = {0};
    CS_TRY(file->container
               ? cs_container_read(data, &bad, file->container, &file->file, offset, size)
               : cs_file_read(&file->file, file->header_size + offset, data, size));
    if (check == CS_CHECK_NEVER)
        return CS_OK;
    if (!file->was_read) /* a store would take the cache line from the other threads */
        file->was_read = true;
    if (bad.count > 0) {
        file->a_bad_block = bad.offset;
        file->bad_blocks += bad.count;
    }
    if (file->deferred.is_on && (check == CS_CHECK_NOW || !file->checksums))
        return cs_deferred_add(file, file->header_size + offset, data, size);
    if (check == CS_CHECK_NOW)
        tally(file, offset, data, size);
    cs_members_tally(&file->members, file->header_size + offset, data, size);
    return CS_OK;
}

cs_status cs_data_file_write(cs_data_file *file, uint64_t offset, const void *data, size_t size) {
    tally(file, offset, data, size);
    cs_members_tally_written(&file->members, file->header_size + offset, data, size);
    return cs_file_write(&file->file, file->header_size + offset, data, size);
}

static void remember_writing(cs_data_file *file, cs_memo *memo) {
    if (file->checksums)
        CS_MEMO_ARRAY(memo, file->checksums, cs_data_file_blocks(file));
    if (file->container)
        cs_container_remember(file->container, memo);
    uint64_t written = file->container ? file->container->end.stored : file->file.size;
    memo->is_stale |= memo->recalls && file->file.opened.size < written;
}

void cs_data_file_remember(cs_data_file *file, cs_memo *memo) {
    if (file->tallies)
        CS_MEMO_ARRAY(memo, file->tallies, cs_data_file_blocks(file));
    cs_members_remember(&file->members, memo);
    if (file->file.writable) {
        remember_writing(file, memo);
        return;
    }
    CS_MEMO(memo, file->was_read);
    CS_MEMO(memo, file->bad_blocks);
    CS_MEMO(memo, file->a_bad_block);
}

cs_status cs_data_file_verdict(const cs_data_file *file) {
    if (file->bad_blocks == 0)
        return CS_OK;
    uint64_t begin = file->a_bad_block, end = CS_MIN(begin + CS_BLOCK_SIZE, file->file.size);
    cs_label fault =
        file->container
            ? cs_label_printf("checksum mismatch or bad encoding in the block at byte %" PRIu64,
                              begin)
            : cs_label_printf("checksum mismatch in bytes %" PRIu64 "..%" PRIu64, begin, end);
    cs_label more = cs_label_printf(" and in %" PRIu64 " more blocks", file->bad_blocks - 1);
    return cs_fail(CS_DAMAGED, "%s: %s%s; " REMEDY, file->file.path, fault.text,
                   file->bad_blocks > 1 ? more.text : "");
}

cs_status cs_data_file_refuse(const cs_data_file *file, uint64_t begin, uint64_t end) {
    return cs_fail(CS_DAMAGED, "%s: checksum mismatch in bytes %" PRIu64 "..%" PRIu64 "; " REMEDY,
                   file->file.path, begin, end);
}

void cs_data_file_begin_pass(cs_data_file *file) {
    if (!file->was_read)
        return;
    for (uint64_t block = 0; file->checksums && block < cs_data_file_blocks(file); block++) {
        file->tallies[block].remainder = 0;
        file->tallies[block].bytes = 0;
    }
    file->bad_blocks = 0;
    file->was_read = false;
}

static cs_status checksum_stretch(uint32_t *checksum, cs_file *file, uint64_t offset,
                                  uint64_t size) {
    uint32_t remainder;
    CS_TRY(cs_file_remainder(&remainder, file, offset, size));
    *checksum = cs_crc_finish(remainder, size);
    return CS_OK;
}

cs_status cs_data_file_check_header(cs_data_file *file) {
    if (file->header_is_checked)
        return CS_OK;
    uint32_t checksum;
    CS_TRY(checksum_stretch(&checksum, &file->file, 0, file->header_size));
    if (checksum != file->header_checksum)
        return cs_fail(CS_DAMAGED, "%s: checksum mismatch in the header; " REMEDY, file->file.path);
    file->header_is_checked = true;
    return CS_OK;
}

cs_status cs_data_file_end_pass(cs_data_file *file) {
    if (!file->was_read)
        return CS_OK;
    CS_TRY(cs_file_check_unchanged(&file->file));
    if (file->container)
        return cs_data_file_verdict(file);
    if (!file->checksums)
        return cs_members_check(&file->members, &file->file);
    for (uint64_t block = 0; block < cs_data_file_blocks(file); block++) {
        uint64_t length = block_length(file, block), seen = file->tallies[block].bytes;
        if (seen == 0 || seen == length)
            continue;
        uint32_t checksum;
        CS_TRY(checksum_stretch(&checksum, &file->file, file->header_size + block * CS_BLOCK_SIZE,
                                length));
        complete_block(file, block, checksum);
    }
    CS_TRY(cs_data_file_verdict(file));
    return cs_data_file_check_header(file);
}
