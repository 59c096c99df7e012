#include "source/hub/client.h"

#include "storage/file.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define DEFAULT_ENDPOINT "https://huggingface.co"
#define DEFAULT_STALL_SECONDS 30
#define BLANKS " \t\r\n"

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && *value ? value : otherwise;
}

static bool is_on(const char *name) {
    const char *value = variable(name, "");
    return strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
           strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0;
}

static cs_status expand_tilde(cs_path *path, const char *text) {
    if (!cs_starts_with(text, "~/"))
        return cs_path_printf(path, "%s", text);
    const char *home = variable("HOME", NULL);
    const struct passwd *user = home ? NULL : getpwuid(getuid());
    if (!home && !user)
        return cs_fail(CS_SYSTEM, "there is no home folder for the cache; set HF_HOME");
    return cs_path_join(path, home ? home : user->pw_dir, text + 2);
}

/* `chosen` if there is one, or else `name` in Hugging Face's home. */
static cs_status find_place(cs_path *path, const char *chosen, const char *name) {
    cs_path home, usual;
    CS_TRY(cs_path_join(&home, variable("XDG_CACHE_HOME", "~/.cache"), "huggingface"));
    CS_TRY(cs_path_join(&usual, variable("HF_HOME", home.text), name));
    return expand_tilde(path, chosen ? chosen : usual.text);
}

static cs_status take_token(cs_path *token, const char *text, const char *origin) {
    text += strspn(text, BLANKS);
    size_t length = strcspn(text, BLANKS);
    if (length >= sizeof token->text || text[length + strspn(text + length, BLANKS)] != '\0')
        return cs_fail(CS_INVALID, "%s does not hold a token alone", origin);
    return cs_path_printf(token, "%.*s", (int)length, text);
}

static cs_status read_token(cs_hub_settings *settings) {
    cs_path *token = &settings->token;
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return CS_OK;
    const char *given = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    if (given)
        return take_token(token, given, "HF_TOKEN");
    cs_path path;
    CS_SCOPED(cs_text) stored = {0};
    /* In a home that several users share, the token is its owner's alone. */
    if (find_place(&path, variable("HF_TOKEN_PATH", NULL), "token") != CS_OK ||
        cs_file_load(&stored, path.text, sizeof token->text) != CS_OK)
        return CS_OK;
    settings->is_token_stored = true;
    return take_token(token, stored.data, path.text);
}

cs_status cs_hub_settings_read(cs_hub_settings *settings) {
    double stall_seconds = strtod(variable("HF_HUB_DOWNLOAD_TIMEOUT", ""), NULL);
    *settings = (cs_hub_settings){
        .is_offline = is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
        .stall_seconds = stall_seconds > 0 ? stall_seconds : DEFAULT_STALL_SECONDS,
        .ca_file = variable("SSL_CERT_FILE",
                            variable("REQUESTS_CA_BUNDLE", variable("CURL_CA_BUNDLE", NULL))),
        .ca_folder = variable("SSL_CERT_DIR", NULL)};
    char *endpoint = settings->endpoint.text;
    CS_TRY(cs_path_printf(&settings->endpoint, "%s", variable("HF_ENDPOINT", DEFAULT_ENDPOINT)));
    while (cs_ends_with(endpoint, "/"))
        endpoint[strlen(endpoint) - 1] = '\0';
    if (!cs_starts_with(endpoint, "https://") && !cs_starts_with(endpoint, "http://"))
        return cs_fail(CS_INVALID, "HF_ENDPOINT must be an https:// or http:// address");
    const char *cache = variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL));
    CS_TRY(find_place(&settings->cache, cache, "hub"));
    return read_token(settings);
}
