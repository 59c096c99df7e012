/* Telling a Hub name from a path, and checking the names that become paths in the cache. */
#include "hub/repository.h"

#include "formats.h"

#include <string.h>

#define WORD "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"
#define LONGEST_PART 96

bool cs_is_hash(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool cs_is_contained_path(const char *path) {
    for (const char *at = path; at && *at; at++)
        if ((unsigned char)*at < ' ')
            return false;
    return path && cs_is_inner_path(path);
}

/* An owner's or a model's name, by the Hub's rules. */
static bool is_part(const char *part, size_t length) {
    return length > 0 && length <= LONGEST_PART && strspn(part, WORD ".-") == length &&
           strchr(WORD, part[0]) && strchr(WORD, part[length - 1]);
}

static bool is_repository(const char *text) {
    const char *model = cs_path_name(text);
    return is_part(model, strlen(model)) && !strstr(text, "--") && !strstr(text, "..") &&
           (model == text || is_part(text, (size_t)(model - 1 - text)));
}

static bool looks_local(const char *source) {
    const char *last = cs_path_name(source);
    cs_label first = cs_label_printf("%.*s", (int)strcspn(source, "/"), source);
    return cs_format_claims(last) || cs_is_json_name(last) || cs_path_exists(first.text);
}

bool cs_hub_name_parse(cs_hub_name *name, const char *source) {
    if (cs_path_exists(source) || strlen(source) >= sizeof name->repository.text)
        return false;
    const char *at = strchr(source, '@');
    name->repository = cs_label_printf("%.*s", (int)strcspn(source, "@"), source);
    name->revision = cs_label_printf("%s", at ? at + 1 : "main");
    return is_repository(name->repository.text) && cs_is_contained_path(name->revision.text) &&
           (at || !looks_local(source));
}
