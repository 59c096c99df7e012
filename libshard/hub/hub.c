#include "hub/repository.h"

#include "base/context.h"
#include "base/memory.h"
#include "folder/names.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A subfolder's weights are often there in two formats, of which loaders fetch and need one. */
static bool has_other_format(const cs_repository *self, const cs_hub_file *file) {
    static const char *const names[] = {"model.safetensors", "pytorch_model.bin"};
    for (size_t i = 0; i < CS_LENGTH(names); i++) {
        cs_path name;
        int length = (int)(cs_path_name(file->name) - file->name);
        const cs_hub_file *other =
            cs_path_printf(&name, "%.*s%s", length, file->name, names[i]) == CS_OK
                ? cs_listing_find(self, name.text)
                : NULL;
        if (other && cs_snapshot_has(self, other))
            return true;
    }
    return false;
}

static bool is_essential(const cs_repository *self, const cs_hub_file *file) {
    return file->is_weights || strcmp(file->name, CS_CONFIG_NAME) == 0 ||
           (cs_file_kind_of(file->name) == CS_WEIGHTS_FILE && !has_other_format(self, file));
}

static const cs_hub_file *first_lacking(const cs_repository *self, bool essentials_only) {
    for (size_t i = 0; i < self->count; i++) {
        const cs_hub_file *file = &self->files[i];
        if (file->is_wanted && !cs_snapshot_has(self, file) &&
            (!essentials_only || is_essential(self, file)))
            return file;
    }
    return NULL;
}

static cs_status choose_by_index(cs_repository *self, const char *folder,
                                 const cs_hub_file *index) {
    cs_path path;
    CS_TRY(cs_path_join(&path, folder, index->name));
    return cs_choose_indexed(self, path.text);
}

/* Marks all the wanted files that can be told without the network. */
static cs_status choose_in_cache(const cs_hub_file **lacking_index, cs_path *snapshot,
                                 cs_repository *self, cs_hub_want want) {
    CS_TRY(cs_snapshot_path(snapshot, self, NULL));
    CS_TRY(cs_choose_side_files(&(bool){false}, self, NULL));
    const cs_hub_file *index = cs_choose_weights(self, want);
    *lacking_index = index && !cs_snapshot_has(self, index) ? index : NULL;
    return index && !*lacking_index ? choose_by_index(self, snapshot->text, index) : CS_OK;
}

static cs_status fill_snapshot(const cs_path *snapshot, cs_repository *self,
                               const cs_hub_file *lacking_index) {
    if (lacking_index) {
        CS_TRY(cs_download(self, lacking_index));
        CS_TRY(choose_by_index(self, snapshot->text, lacking_index));
    }
    cs_status status = CS_OK;
    for (bool has_more = true; status == CS_OK && has_more;)
        if ((status = cs_download(self, NULL)) == CS_OK)
            status = cs_choose_side_files(&has_more, self, NULL);
    /* After a failure too, since the listing is what shows a snapshot to be partial. */
    if (cs_path_exists(snapshot->text)) {
        char reason[CS_MESSAGE_SIZE];
        snprintf(reason, sizeof reason, "%s", cs_last_error());
        cs_repository_remember(self);
        cs_set_error("%s", reason);
    }
    return status;
}

static cs_status fill_view(cs_path *folder, cs_hub_view **view, cs_repository *self,
                           const cs_hub_file *lacking_index) {
    CS_TRY(cs_hub_view_open(view, folder, self, first_lacking(self, false)));
    if (lacking_index)
        CS_TRY(choose_by_index(self, folder->text, lacking_index));
    for (bool has_more = true; has_more;)
        CS_TRY(cs_choose_side_files(&has_more, self, folder->text));
    return CS_OK;
}

static bool wants_any(const cs_repository *self, cs_hub_want want) {
    for (size_t i = 0; i < self->count; i++)
        if (want == CS_HUB_SIDE_FILES ? self->files[i].is_wanted : self->files[i].is_weights)
            return true;
    return false;
}

static cs_status use_hub(cs_path *folder, cs_hub_view **view, cs_repository *self,
                         cs_hub_want want) {
    const cs_hub_file *lacking_index;
    CS_TRY(cs_listing_get(self));
    CS_TRY(choose_in_cache(&lacking_index, folder, self, want));
    if (!wants_any(self, view ? CS_HUB_SIDE_FILES : want))
        return cs_fail(CS_UNSUPPORTED, "it has no %s at its top level",
                       want == CS_HUB_SIDE_FILES ? "config" : "safetensors or PyTorch weights");
    if (!view)
        return fill_snapshot(folder, self, lacking_index);
    return first_lacking(self, false) ? fill_view(folder, view, self, lacking_index) : CS_OK;
}

/* If it cannot be completed, a snapshot will do if it has the weights and the config. */
static cs_status use_cache_alone(cs_path *folder, cs_repository *self, cs_hub_want want,
                                 bool needs_weights) {
    const cs_hub_file *lacking;
    bool has_listing = self->count > 0;
    if (!has_listing)
        CS_TRY(cs_listing_guess(self));
    CS_TRY(choose_in_cache(&lacking, folder, self, want));
    if ((lacking = first_lacking(self, true)))
        return cs_fail(CS_SYSTEM, "it lacks %s", lacking->name);
    if (!wants_any(self, needs_weights ? want : CS_HUB_SIDE_FILES))
        return cs_fail(CS_SYSTEM, "it lacks the weights");
    const cs_context *context = &self->client.context;
    if (!has_listing)
        cs_note(context, "the Hub's list of files cannot be had; the cache may lack side files");
    for (size_t i = 0; i < self->count; i++)
        if (self->files[i].is_wanted && !cs_snapshot_has(self, &self->files[i]))
            cs_note(context, "going without %s, which cannot be fetched", self->files[i].name);
    return CS_OK;
}

/* A download that failed midway is an error, since the next run may finish it. */
static bool may_make_do(const cs_repository *self) {
    cs_path snapshot;
    return *self->commit && cs_snapshot_path(&snapshot, self, NULL) == CS_OK &&
           cs_path_exists(snapshot.text) &&
           (!self->client.has_answered || self->count == 0 || access(snapshot.text, W_OK) != 0);
}

static cs_status locate(cs_path *folder, cs_hub_view **view, cs_repository *self,
                        cs_hub_want want) {
    cs_status status = use_hub(folder, view, self, want);
    if (status == CS_OK || status == CS_CANCELLED || !may_make_do(self))
        return status;
    char reason[CS_MESSAGE_SIZE];
    snprintf(reason, sizeof reason, "%s", cs_last_error());
    if (use_cache_alone(folder, self, want, !view) == CS_OK)
        return CS_OK;
    cs_prefix_error("%s; the cached copy is incomplete", reason);
    return status;
}

cs_status cs_hub_locate(cs_path *path, cs_hub_view **view, const char *source, cs_hub_want want,
                        const cs_context *context) {
    cs_hub_name name;
    if (!cs_hub_name_parse(&name, source))
        return cs_path_printf(path, "%s", source);
    cs_repository *self;
    cs_status status = cs_repository_open(&self, &name, context);
    if (status == CS_OK)
        status = locate(path, view, self, want);
    if (status == CS_OK) {
        cs_note(&self->client.context, "%s is the Hub's model at commit %s", source, self->commit);
    } else if (self && *self->commit) {
        cs_prefix_error("%s on the Hub", source);
    } else {
        cs_prefix_error("%s: No such file or directory; as a name on the Hub", source);
    }
    if (!view || !*view)
        cs_repository_close(self);
    return status;
}
