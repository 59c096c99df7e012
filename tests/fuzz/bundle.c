#include "bundle.h"

#include "storage/file.h"
#include "storage/path.h"

#include <string.h>

#define MARK "\n==> "
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./"

static const char *next_mark(const char *from, const char *end) {
    const char *mark = memmem(from, (size_t)(end - from), MARK, strlen(MARK));
    return mark ? mark : end;
}

static void add_file(bundle *files, const char *begin, const char *end) {
    const char *line_end = memchr(begin, '\n', (size_t)(end - begin));
    if (!line_end)
        return;
    cs_label name = cs_label_printf("%.*s", (int)(line_end - begin), begin);
    if (name.text[strspn(name.text, NAME_CHARACTERS)] || strstr(name.text, ".."))
        return;
    bundle_file *file = &files->files[files->count++];
    *file = (bundle_file){.name = name};
    cs_text_append(&file->content, line_end + 1, (size_t)(end - line_end - 1));
}

void bundle_split(bundle *files, const uint8_t *data, size_t size) {
    const char *end = (const char *)data + size;
    files->count = 0;
    for (const char *mark = next_mark((const char *)data, end);
         mark < end && files->count < BUNDLE_MAX_FILES;) {
        const char *begin = mark + strlen(MARK);
        mark = next_mark(begin, end);
        add_file(files, begin, mark);
    }
}

void bundle_free(bundle *files) {
    for (size_t i = 0; i < files->count; i++)
        cs_text_free(&files->files[i].content);
}

const bundle_file *bundle_find(const bundle *files, const char *name) {
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->files[i].name.text, name) == 0)
            return &files->files[i];
    return NULL;
}

void bundle_write(const bundle *files, const char *folder) {
    for (const bundle_file *file = files->files; file < files->files + files->count; file++) {
        cs_path path;
        if (cs_path_join(&path, folder, file->name.text) == CS_OK)
            (void)cs_file_save(path.text, &file->content);
    }
}
