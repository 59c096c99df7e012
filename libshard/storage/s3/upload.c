#include "storage/s3/upload.h"

#include "storage/s3/chunks.h"
#include "storage/s3/folders.h"

#include <assert.h>
#include <errno.h>

typedef struct {
    cs_s3_upload *upload;
    size_t number;
    uint64_t filled;
    cs_s3_chunk chunks[];
} waiting_part;

struct cs_s3_upload {
    char *path;
    cs_s3_job *job;
    uint64_t size, part_size;
    bool is_sent, is_ready, is_complete;

    pthread_mutex_t beginning; /* guards these two */
    cs_s3_multipart multipart;
    bool has_begun;

    pthread_mutex_t lock; /* guards what follows */
    pthread_cond_t part_sent;
    int sending;
    cs_status status; /* of the first part that failed */
    char *message;
    uint64_t written;
    size_t part_count;
    waiting_part **waiting; /* NULL before a part's first byte, and once it is sent */
    char **etags;           /* NULL until then */
};

cs_status cs_s3_upload_create(cs_s3_upload **upload, const char *path, uint64_t size) {
    cs_s3_job *job = cs_s3_job_at(path);
    CS_TRY(CS_NEW(*upload, 1));
    **upload = (cs_s3_upload){.job = job,
                              size,
                              cs_s3_part_size(size),
                              .beginning = PTHREAD_MUTEX_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .part_sent = PTHREAD_COND_INITIALIZER};
    if (job)
        job->unfinished++;
    return cs_copy_string(&(*upload)->path, job && job->is_file ? job->destination.text : path);
}

static size_t chunks_a_part(const cs_s3_upload *self) {
    return self->part_size / CS_CHUNK_SIZE;
}

/* The next two hold the lock. */

static cs_status recall_failure(const cs_s3_upload *self) {
    return self->status == CS_OK
               ? CS_OK
               : cs_fail(self->status, "%s", self->message ? self->message : "out of memory");
}

static cs_status find_part(waiting_part **part, cs_s3_upload *self, size_t number) {
    CS_TRY(recall_failure(self));
    if (number >= CS_S3_MAX_PARTS)
        return cs_fail(CS_UNSUPPORTED,
                       "%s: a compressed file above %s cannot be uploaded; use more files",
                       self->path, cs_size_label(CS_S3_MAX_PARTS * self->part_size).text);
    for (; self->part_count <= number; self->part_count++) {
        /* NOLINTNEXTLINE(bugprone-sizeof-expression): it is an array of pointers */
        CS_TRY(CS_GROW(self->waiting, self->part_count));
        CS_TRY(CS_GROW(self->etags, self->part_count));
        self->waiting[self->part_count] = NULL;
        self->etags[self->part_count] = NULL;
    }
    assert(!self->etags[number]);
    if (!self->waiting[number])
        self->waiting[number] =
            calloc(1, sizeof **part + chunks_a_part(self) * sizeof(cs_s3_chunk));
    *part = self->waiting[number];
    return *part ? CS_OK : cs_out_of_memory();
}

/* The lease is checked after the upload exists, so whoever takes it later will abort the upload. */
static cs_status begin(cs_s3_upload *self) {
    if (self->has_begun)
        return CS_OK;
    cs_s3_multipart_free(&self->multipart);
    CS_TRY(
        cs_s3_multipart_begin(&self->multipart, self->path, self->job ? self->job->id.text : "0"));
    cs_status status = self->job ? cs_s3_job_check(self->job) : CS_OK;
    if (status == CS_REFUSED) /* the new holder may have ended already */
        cs_s3_abort(&self->multipart);
    self->has_begun = status == CS_OK;
    return status;
}

static cs_status read_part(void *user, uint64_t offset, char *data, size_t size) {
    const waiting_part *part = user;
    for (size_t step; size > 0; offset += step, data += step, size -= step) {
        step = CS_MIN(size, CS_CHUNK_SIZE - offset % CS_CHUNK_SIZE);
        CS_TRY(cs_s3_chunk_read(&part->chunks[offset / CS_CHUNK_SIZE], offset % CS_CHUNK_SIZE, data,
                                step));
    }
    return CS_OK;
}

/* Once `sending` has dropped, the upload may be freed. */
static void end_sending(waiting_part *part, cs_status status, char *etag) {
    cs_s3_upload *self = part->upload;
    size_t number = part->number;
    cs_s3_chunks_free(part->chunks, chunks_a_part(self), true);
    pthread_mutex_lock(&self->lock);
    free(part);
    self->etags[number] = etag;
    self->waiting[number] = NULL;
    if (status != CS_OK && self->status == CS_OK) {
        self->status = status;
        cs_copy_string(&self->message, cs_last_error());
    }
    self->sending--;
    pthread_cond_broadcast(&self->part_sent);
    pthread_mutex_unlock(&self->lock);
}

static void *send_in_background(void *argument) {
    waiting_part *part = argument;
    cs_s3_upload *self = part->upload;
    pthread_mutex_lock(&self->beginning);
    cs_status status = begin(self);
    pthread_mutex_unlock(&self->beginning);
    char *etag = NULL;
    if (status == CS_OK)
        status = cs_s3_put_part(&etag, &self->multipart, part->number,
                                (cs_s3_body){part->filled, .read = read_part, part});
    end_sending(part, status, etag);
    return NULL;
}

/* A tile may fill the parts of many files, which must not have to wait for each other. */
static void send_part(cs_s3_upload *self, waiting_part *part, size_t number) {
    part->upload = self;
    part->number = number;
    cs_s3_chunks_begin_sending();
    pthread_mutex_lock(&self->lock);
    self->sending++;
    pthread_mutex_unlock(&self->lock);
    pthread_t thread;
    errno = pthread_create(&thread, NULL, send_in_background, part);
    if (errno == 0)
        pthread_detach(thread);
    else
        end_sending(part, cs_fail_errno("cannot start a thread"), NULL);
}

static void await_parts(cs_s3_upload *self) {
    pthread_mutex_lock(&self->lock);
    while (self->sending > 0)
        pthread_cond_wait(&self->part_sent, &self->lock);
    pthread_mutex_unlock(&self->lock);
}

/* One thread copies at a time, so that parts fill up one after another, and not all by halves. */
static cs_status copy_into(waiting_part *part, uint64_t offset, const char *data, size_t size) {
    static pthread_mutex_t copying = PTHREAD_MUTEX_INITIALIZER;
    cs_status status = CS_OK;
    pthread_mutex_lock(&copying);
    for (size_t step; status == CS_OK && size > 0; offset += step, data += step, size -= step) {
        step = CS_MIN(size, CS_CHUNK_SIZE - offset % CS_CHUNK_SIZE);
        status = cs_s3_chunk_write(&part->chunks[offset / CS_CHUNK_SIZE], offset % CS_CHUNK_SIZE,
                                   data, step);
    }
    pthread_mutex_unlock(&copying);
    return status;
}

static cs_status write_in_part(cs_s3_upload *self, uint64_t offset, const char *data, size_t size,
                               uint64_t end) {
    size_t number = offset / self->part_size;
    waiting_part *part;
    pthread_mutex_lock(&self->lock);
    cs_status status = find_part(&part, self, number);
    pthread_mutex_unlock(&self->lock);
    CS_TRY(status);
    CS_TRY(copy_into(part, offset % self->part_size, data, size));
    pthread_mutex_lock(&self->lock);
    self->written += size;
    uint64_t filled = part->filled += size;
    pthread_mutex_unlock(&self->lock);
    uint64_t whole = CS_MIN(self->part_size, end - number * self->part_size);
    assert(filled <= whole);
    if (filled == whole)
        send_part(self, part, number);
    return CS_OK;
}

cs_status cs_s3_upload_write(cs_s3_upload *upload, uint64_t offset, const char *data, size_t size,
                             bool grows) {
    uint64_t end = grows || !upload->job ? UINT64_MAX : upload->size;
    for (size_t step; size > 0; offset += step, data += step, size -= step) {
        step = CS_MIN(size, upload->part_size - offset % upload->part_size);
        CS_TRY(write_in_part(upload, offset, data, step, end));
    }
    return CS_OK;
}

static cs_status complete(cs_s3_upload *self, const char *replaces) {
    for (size_t i = 0; i < self->part_count; i++)
        assert(self->etags[i]);
    CS_TRY(cs_s3_complete(&self->multipart, self->etags, self->part_count, replaces,
                          cs_s3_job_guard(self->job)));
    cs_s3_forget_folders();
    self->is_complete = true;
    if (self->job)
        self->job->unfinished--;
    return CS_OK;
}

/* Nothing outside a job needs its guard, and one request leaves nothing behind if it is cut. */
static cs_status put_whole(cs_s3_upload *self, waiting_part *part) {
    CS_SCOPED(cs_s3_reply) reply = {0};
    CS_TRY(cs_s3_send(&reply, &(cs_s3_request){"PUT", self->path,
                                               .body = {part->filled, .read = read_part, part}}));
    cs_s3_forget_folders();
    return CS_OK;
}

cs_status cs_s3_upload_sync(cs_s3_upload *upload, uint64_t size) {
    assert(upload->written <= size);
    if (upload->written < size || upload->is_sent)
        return CS_OK;
    await_parts(upload);
    CS_TRY(recall_failure(upload));
    upload->is_sent = true;
    size_t number = (CS_MAX(size, 1) - 1) / upload->part_size;
    if (size == 0 || upload->waiting[number]) {
        waiting_part *last;
        CS_TRY(find_part(&last, upload, number));
        if (!upload->job && size < upload->part_size)
            return put_whole(upload, last);
        send_part(upload, last, number);
        await_parts(upload);
        CS_TRY(recall_failure(upload));
    }
    if (!upload->job || !upload->job->is_file)
        return complete(upload, upload->job ? "" : NULL);
    upload->job->ready = upload;
    upload->is_ready = true;
    return CS_OK;
}

cs_status cs_s3_upload_commit(cs_s3_upload *upload) {
    return complete(upload, upload->job->replaces.text);
}

void cs_s3_upload_close(cs_s3_upload *upload) {
    if (upload && !upload->is_ready)
        cs_s3_upload_free(upload);
}

void cs_s3_upload_free(cs_s3_upload *upload) {
    if (!upload)
        return;
    await_parts(upload);
    if (!upload->job && upload->has_begun && !upload->is_complete)
        cs_s3_abort(&upload->multipart);
    for (size_t i = 0; i < upload->part_count; i++) {
        if (upload->waiting[i])
            cs_s3_chunks_free(upload->waiting[i]->chunks, chunks_a_part(upload), false);
        free(upload->waiting[i]);
        free(upload->etags[i]);
    }
    cs_s3_multipart_free(&upload->multipart);
    free((void *)upload->waiting);
    free((void *)upload->etags);
    free(upload->message);
    free(upload->path);
    free(upload);
}
