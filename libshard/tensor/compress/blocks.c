/* A block is encoded by splitting its values into byte planes, so that exponents, which vary
 * little, are apart from mantissas, which are noise. zstd then codes each plane that is not noise.
 */
#include "tensor/compress/blocks.h"

#include "base/dtype.h"

#include <string.h>
#define ZSTD_STATIC_LINKING_ONLY /* for the name of one parameter */
#include <zstd.h>

int64_t cs_block_end(const cs_striping *striping, int64_t element) {
    int64_t stripe = CS_STRIPE_LENGTH / (cs_dtype_bits(striping->dtype) == 64 ? 2 : 1);
    cs_runs runs = cs_runs_of(striping->box, striping->shape, (cs_range){element, element + 1}, 0);
    int64_t place = cs_runs_peek(&runs).begin;
    cs_range rest = {place, CS_MIN((place / stripe + 1) * stripe, cs_shape_count(striping->shape))};
    return cs_box_overlap(striping->box, striping->shape, rest).end;
}

uint64_t cs_block_count(const cs_striping *striping) {
    int64_t elements = cs_box_count(striping->box, striping->shape->ndim);
    uint64_t count = 0;
    for (int64_t element = 0; element < elements; element = cs_block_end(striping, element))
        count++;
    return count;
}

#define MAX_CODECS 16
#define SIZE_FIELD sizeof(uint32_t)

struct cs_codec {
    cs_codec *next_idle;
    ZSTD_CCtx *encoder;
    ZSTD_DCtx *decoder;
    _Alignas(16) char planes[CS_MAX_BLOCK_SIZE];
    char buffer[ZSTD_COMPRESSBOUND(CS_MAX_BLOCK_SIZE) + CS_KIB];
};

static struct {
    pthread_mutex_t lock;
    pthread_cond_t returned;
    cs_codec *idle;
    int lent;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .returned = PTHREAD_COND_INITIALIZER};

cs_grouping cs_grouping_for(cs_dtype dtype) {
    if (dtype == CS_F32 || dtype == CS_C64)
        return (cs_grouping){4, true};
    return (cs_grouping){(uint8_t)CS_CEIL_DIV(cs_dtype_bits(dtype), 8), dtype == CS_BF16};
}

static void free_codec(cs_codec *codec) {
    ZSTD_freeCCtx(codec->encoder);
    ZSTD_freeDCtx(codec->decoder);
    free(codec);
}

/* Weights hardly ever repeat, and chance matches cost more than they save. So zstd looks only for
 * long runs, in long strides, and its Huffman coder does the work. */
static bool configure(ZSTD_CCtx *encoder) {
    static const struct {
        ZSTD_cParameter name;
        int value;
    } parameters[] = {
        {ZSTD_c_strategy, ZSTD_fast},
        {ZSTD_c_hashLog, 6},
        {ZSTD_c_minMatch, 7},
        {ZSTD_c_targetLength, 1024},
        {ZSTD_c_literalCompressionMode, 1}, /* on, which long strides would turn off */
    };
    bool accepted = true;
    for (size_t i = 0; i < CS_LENGTH(parameters); i++)
        accepted &=
            !ZSTD_isError(ZSTD_CCtx_setParameter(encoder, parameters[i].name, parameters[i].value));
    return accepted;
}

static cs_status add_codec(void) {
    cs_codec *codec;
    CS_TRY(CS_NEW(codec, 1));
    codec->encoder = ZSTD_createCCtx();
    codec->decoder = ZSTD_createDCtx();
    if (!codec->encoder || !codec->decoder || !configure(codec->encoder)) {
        free_codec(codec);
        return cs_fail(CS_SYSTEM, "cannot start zstd %s", ZSTD_versionString());
    }
    pool.idle = codec;
    return CS_OK;
}

cs_status cs_codec_borrow(cs_codec **codec) {
    pthread_mutex_lock(&pool.lock);
    while (pool.lent == MAX_CODECS)
        pthread_cond_wait(&pool.returned, &pool.lock);
    cs_status status = pool.idle ? CS_OK : add_codec();
    if (status == CS_OK) {
        *codec = pool.idle;
        pool.idle = pool.idle->next_idle;
        pool.lent++;
    }
    pthread_mutex_unlock(&pool.lock);
    return status;
}

void cs_codec_return(cs_codec *codec) {
    pthread_mutex_lock(&pool.lock);
    codec->next_idle = pool.idle;
    pool.idle = codec;
    pool.lent--;
    pthread_cond_broadcast(&pool.returned);
    pthread_mutex_unlock(&pool.lock);
}

void cs_codecs_trim(void) {
    pthread_mutex_lock(&pool.lock);
    while (pool.idle) {
        cs_codec *codec = pool.idle;
        pool.idle = codec->next_idle;
        free_codec(codec);
    }
    pthread_mutex_unlock(&pool.lock);
}

void *cs_codec_buffer(cs_codec *codec) {
    return codec->buffer;
}

/* Spares zstd the mantissas. If two bytes of a sample are equal at most 9/8 as often as random ones
 * are, their entropy is above 7.8 bits. */
static bool is_noise(const char *plane, size_t count) {
    const size_t stretches = 16, length = CS_MIN(count / stretches, 256), size = stretches * length;
    uint32_t seen[256] = {0};
    uint64_t equal_pairs = 0;
    for (size_t stretch = 0; stretch < stretches; stretch++)
        for (size_t i = 0; i < length; i++)
            equal_pairs += seen[(uint8_t)plane[count / stretches * stretch + i]]++;
    uint64_t pairs = size * (size - 1) / 2;
    return equal_pairs * 256 * 8 <= pairs * 9;
}

/* Puts the plane at `at` in the buffer: as a zstd frame if that is shorter, else as it is. */
static cs_status encode_plane(size_t *length, cs_codec *codec, size_t at, const char *plane,
                              size_t count) {
    *length = is_noise(plane, count) ? count
                                     : ZSTD_compress2(codec->encoder, codec->buffer + at,
                                                      sizeof codec->buffer - at, plane, count);
    if (ZSTD_isError(*length))
        return cs_fail(CS_SYSTEM, "zstd failed: %s", ZSTD_getErrorName(*length));
    if (*length >= count) {
        *length = count;
        memcpy(codec->buffer + at, plane, count);
    }
    return CS_OK;
}

cs_status cs_codec_encode(void *stored, size_t *stored_size, cs_codec *codec, const void *values,
                          size_t size, cs_grouping grouping) {
    size_t count = size / grouping.width, used = grouping.width * SIZE_FIELD;
    cs_planes_split(codec->planes, values, count, grouping);
    for (size_t p = 0; p < grouping.width; p++) {
        size_t length;
        CS_TRY(encode_plane(&length, codec, used, codec->planes + p * count, count));
        memcpy(codec->buffer + p * SIZE_FIELD, &(uint32_t){(uint32_t)length}, SIZE_FIELD);
        used += length;
    }
    *stored_size = CS_MIN(used, size);
    memmove(stored, used < size ? codec->buffer : values, *stored_size);
    return CS_OK;
}

static bool decode_plane(char *plane, size_t count, cs_codec *codec, const char *stored,
                         size_t length) {
    if (length != count)
        return ZSTD_decompressDCtx(codec->decoder, plane, count, stored, length) == count;
    memcpy(plane, stored, count);
    return true;
}

bool cs_codec_decode(void *values, size_t size, cs_codec *codec, const void *stored,
                     size_t stored_size, cs_grouping grouping) {
    if (stored_size == size) {
        if (values != stored)
            memmove(values, stored, size);
        return true;
    }
    size_t width = grouping.width, used = width * SIZE_FIELD;
    bool is_known = width == 2 || width == 4 || (!grouping.rotates && (width == 1 || width == 8));
    if (!is_known || size % width != 0 || used > stored_size)
        return false;
    size_t count = size / width;
    const char *bytes = stored;
    for (size_t p = 0; p < width; p++) {
        uint32_t length;
        memcpy(&length, bytes + p * SIZE_FIELD, SIZE_FIELD);
        if (length > stored_size - used ||
            !decode_plane(codec->planes + p * count, count, codec, bytes + used, length))
            return false;
        used += length;
    }
    cs_planes_join(values, codec->planes, count, grouping);
    return used == stored_size;
}
