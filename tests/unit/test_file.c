#include "storage/file.h"
#include "support.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

Test(file, is_written_and_read_by_position) {
    cs_path path = scratch_path("new/folder/data");
    cs_file file;
    assert_ok(cs_file_create(&file, path.text, 9));
    assert_ok(cs_file_write(&file, 4, "shard", 5));
    assert_ok(cs_file_write(&file, 0, "colo", 4));
    assert_ok(cs_file_sync(&file));
    cs_file_close(&file);

    char middle[5] = "";
    assert_ok(cs_file_open(&file, path.text));
    cr_assert_eq(file.size, 9);
    assert_ok(cs_file_read(&file, 2, middle, 4));
    cr_assert_str_eq(middle, "losh");
    cs_file_close(&file);
}

Test(file, offsets_reach_beyond_4_gib) {
    const uint64_t far = ((uint64_t)1 << 32) + 1;
    cs_path path = scratch_path("sparse");
    cs_file file;
    assert_ok(cs_file_create(&file, path.text, 0));
    assert_ok(cs_file_write(&file, far, "end", 3));
    cs_file_close(&file);

    char tail[4] = "";
    assert_ok(cs_file_open(&file, path.text));
    cr_assert_eq(file.size, far + 3);
    assert_ok(cs_file_read(&file, far, tail, 3));
    cr_assert_str_eq(tail, "end");
    cs_file_close(&file);
}

Test(file, says_why_it_cannot_be_opened) {
    cs_file file;
    cr_assert_eq(symlink("../blobs/gone", scratch_path("link").text), 0);
    cr_assert_eq(mkfifo(scratch_path("pipe").text, 0600), 0);
    assert_fails(cs_file_open(&file, scratch_path("absent").text), CS_DAMAGED,
                 "absent: the file is missing");
    assert_fails(cs_file_open(&file, scratch_path("link").text), CS_DAMAGED,
                 "link: a dangling link to ../blobs/gone");
    assert_fails(cs_file_open(&file, scratch_path("pipe").text), CS_DAMAGED,
                 "pipe: not a regular file");
    cs_file_close(&file);
}

Test(file, saving_never_replaces_and_loading_has_a_limit) {
    cs_path path = scratch_path("note");
    cs_text text = {0};
    cs_text_add(&text, "first");
    assert_ok(cs_file_save(path.text, &text));
    cs_text_add(&text, " and second");
    assert_fails(cs_file_save(path.text, &text), CS_SYSTEM, "cannot create");
    cs_text_free(&text);

    assert_fails(cs_file_load(&text, path.text, 4), CS_UNSUPPORTED, "above the limit");
    assert_ok(cs_file_load(&text, path.text, 5));
    cr_assert_str_eq(text.data, "first");
    cs_text_free(&text);
}

Test(file, notices_a_change_while_it_is_open) {
    cs_path path = scratch_path("data");
    write_file(path.text, "12345678", 8);
    cs_file file;
    assert_ok(cs_file_open(&file, path.text));
    assert_ok(cs_file_check_unchanged(&file));

    /* An explicit time: two writes in a row can fall within one tick of the file system. */
    const struct timespec long_ago[2] = {{.tv_sec = 1}, {.tv_sec = 1}};
    cr_assert_eq(utimensat(AT_FDCWD, path.text, long_ago, 0), 0);
    assert_fails(cs_file_check_unchanged(&file), CS_REFUSED, "data: changed while being read");

    char data[8];
    cr_assert_eq(truncate(path.text, 5), 0);
    assert_fails(cs_file_read(&file, 0, data, sizeof data), CS_SYSTEM, "data: the file shrank");
    cs_file_close(&file);
}

enum { DESCRIPTOR_LIMIT = 64, FILES = 4 * DESCRIPTOR_LIMIT, THREADS = 4 };

typedef struct {
    cs_file *files;
    size_t slot;
    int failures;
} worker;

/* Each thread has a slot in every file, and writes or checks a number of its own there. */
static void *visit_files(void *argument) {
    worker *self = argument;
    for (size_t i = 0; i < FILES; i++) {
        cs_file *file = &self->files[i];
        uint64_t expected = i * THREADS + self->slot + 1, found = 0;
        uint64_t offset = self->slot * sizeof expected;
        if (file->writable)
            self->failures += cs_file_write(file, offset, &expected, sizeof expected) != CS_OK;
        else
            self->failures +=
                cs_file_read(file, offset, &found, sizeof found) != CS_OK || found != expected;
    }
    return NULL;
}

static void visit_from_all_threads_and_close(cs_file *files) {
    pthread_t threads[THREADS];
    worker workers[THREADS];
    for (size_t t = 0; t < THREADS; t++) {
        workers[t] = (worker){.files = files, .slot = t};
        cr_assert_eq(pthread_create(&threads[t], NULL, visit_files, &workers[t]), 0);
    }
    int failures = 0;
    for (size_t t = 0; t < THREADS; t++) {
        pthread_join(threads[t], NULL);
        failures += workers[t].failures;
    }
    cr_assert_eq(failures, 0, "%d transfers failed", failures);
    for (size_t i = 0; i < FILES; i++)
        cs_file_close(&files[i]);
}

static int count_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < DESCRIPTOR_LIMIT; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

Test(file, threads_share_more_files_than_the_process_has_descriptors) {
    cr_assert_eq(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT}), 0);
    int before = count_descriptors();
    static cs_file files[FILES];
    for (int i = 0; i < FILES; i++)
        assert_ok(cs_file_create(&files[i], scratch_path(cs_label_printf("%d", i).text).text,
                                 THREADS * sizeof(uint64_t)));
    visit_from_all_threads_and_close(files);
    for (int i = 0; i < FILES; i++)
        assert_ok(cs_file_open(&files[i], scratch_path(cs_label_printf("%d", i).text).text));
    visit_from_all_threads_and_close(files);
    cr_assert_eq(count_descriptors(), before, "descriptors leaked");
}
