/* An object cannot be appended to. So the record of a run in an object store is kept in a temporary
 * folder, and uploaded from time to time. */
#include "history.h"

#include "base/clock.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const record_names[] = {STEPS_FILE, EVALUATIONS_FILE, CURVE_FILE, EVENTS_FILE,
                                           NULL};

cs_status mirror_open(mirror *self, const char *out) {
    *self = (mirror){.out = out, .last_upload = cs_now()};
    snprintf(self->folder.text, sizeof self->folder.text, "%s", out);
    if (!cs_run_is_remote(out))
        return CS_OK;
    const char *temporary = getenv("TMPDIR");
    self->folder = in_folder(temporary && *temporary ? temporary : "/tmp", "colotrain-XXXXXX");
    if (!mkdtemp(self->folder.text))
        return cs_fail_errno("cannot create %s", self->folder.text);
    self->is_temporary = true;
    run_path events = in_folder(self->folder.text, EVENTS_FOLDER);
    if (mkdir(events.text, ACCESSPERMS) != 0)
        return cs_fail_errno("cannot create %s", events.text);
    for (const char *const *name = record_names; *name; name++)
        CS_TRY(cs_run_mirror_file(in_folder(self->folder.text, *name).text,
                                  in_folder(out, *name).text));
    return CS_OK;
}

cs_status mirror_upload(mirror *self, const char *name) {
    self->last_upload = cs_now();
    return self->is_temporary ? cs_run_mirror_file(in_folder(self->out, name).text,
                                                   in_folder(self->folder.text, name).text)
                              : CS_OK;
}

void mirror_free(mirror *self) {
    if (!self->is_temporary)
        return;
    for (const char *const *name = record_names; *name; name++)
        unlink(in_folder(self->folder.text, *name).text);
    rmdir(in_folder(self->folder.text, EVENTS_FOLDER).text);
    rmdir(self->folder.text);
    self->is_temporary = false;
}
