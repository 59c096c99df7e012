#include "storage/s3/chunks.h"

#include "storage/file.h"
#include "storage/staging.h"

#include <string.h>
#include <sys/mman.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static pthread_cond_t freed = PTHREAD_COND_INITIALIZER;
static size_t in_use, mapped; /* chunks: all that have a place; and those in memory, spare or not */
static char *spare;           /* each starts with the address of the next */
static int sending;
static cs_file overflow;
static uint32_t slots, *spare_slots;
static size_t spare_slot_count;

static char *take_spare(void) {
    char *memory = spare;
    memcpy((void *)&spare, memory, sizeof spare);
    return memory;
}

static cs_status place_in_file(cs_s3_chunk *chunk) {
    if (!overflow.path) {
        cs_status status = cs_file_create_temporary(&overflow, cs_temporary_folder(), 0);
        if (status != CS_OK) {
            cs_file_close(&overflow);
            return status;
        }
    }
    if (spare_slot_count == 0)
        CS_TRY(CS_GROW(spare_slots, slots)); /* so that freeing cannot fail */
    chunk->slot = spare_slot_count > 0 ? spare_slots[--spare_slot_count] : ++slots;
    return CS_OK;
}

static bool has_place(const cs_s3_chunk *chunk) {
    return chunk->memory || chunk->slot;
}

static bool is_memory_full(void) {
    return !spare && (mapped + 1) * CS_CHUNK_SIZE > cs_part_memory();
}

/* malloc would keep what one thread frees from the others. */
static cs_status place_in_memory(cs_s3_chunk *chunk) {
    if (spare) {
        chunk->memory = take_spare();
        return CS_OK;
    }
    void *memory =
        mmap(NULL, CS_CHUNK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return cs_out_of_memory();
    chunk->memory = memory;
    mapped++;
    return CS_OK;
}

static cs_status place(cs_s3_chunk *chunk) {
    pthread_mutex_lock(&lock);
    while (is_memory_full() && sending > 0)
        pthread_cond_wait(&freed, &lock);
    cs_status status = is_memory_full() ? place_in_file(chunk) : place_in_memory(chunk);
    in_use += status == CS_OK;
    pthread_mutex_unlock(&lock);
    return status;
}

static uint64_t offset_in_file(const cs_s3_chunk *chunk, size_t offset) {
    return (chunk->slot - 1) * CS_CHUNK_SIZE + offset;
}

cs_status cs_s3_chunk_write(cs_s3_chunk *chunk, size_t offset, const char *data, size_t size) {
    if (!has_place(chunk))
        CS_TRY(place(chunk));
    if (!chunk->memory)
        return cs_file_write(&overflow, offset_in_file(chunk, offset), data, size);
    memcpy(chunk->memory + offset, data, size);
    return CS_OK;
}

cs_status cs_s3_chunk_read(const cs_s3_chunk *chunk, size_t offset, char *data, size_t size) {
    if (!chunk->memory)
        return cs_file_read(&overflow, offset_in_file(chunk, offset), data, size);
    memcpy(data, chunk->memory + offset, size);
    return CS_OK;
}

void cs_s3_chunks_begin_sending(void) {
    pthread_mutex_lock(&lock);
    while (sending >= CS_REMOTE_REQUESTS)
        pthread_cond_wait(&freed, &lock);
    sending++;
    pthread_mutex_unlock(&lock);
}

static void give_all_back(void) {
    for (; spare; mapped--)
        munmap(take_spare(), CS_CHUNK_SIZE);
    cs_file_close(&overflow);
    free(spare_slots);
    spare_slots = NULL;
    spare_slot_count = slots = 0;
}

void cs_s3_chunks_free(cs_s3_chunk *chunks, size_t count, bool were_sent) {
    pthread_mutex_lock(&lock);
    for (cs_s3_chunk *chunk = chunks; chunk < chunks + count; chunk++) {
        in_use -= has_place(chunk);
        if (chunk->memory) {
            memcpy(chunk->memory, (void *)&spare, sizeof spare);
            spare = chunk->memory;
        } else if (chunk->slot) {
            spare_slots[spare_slot_count++] = chunk->slot;
        }
    }
    sending -= were_sent;
    if (in_use == 0)
        give_all_back();
    pthread_cond_broadcast(&freed);
    pthread_mutex_unlock(&lock);
}
