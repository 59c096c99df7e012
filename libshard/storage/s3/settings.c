#include "storage/s3/settings.h"

#include "base/memory.h"
#include "storage/file.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#define DEFAULT_ATTEMPTS 10
#define RENEWAL_SECONDS 300 /* before credentials expire */

/* ---- Profile files. INI libraries know nothing of their nested keys. ---- */

static cs_str trim(const char *begin, const char *end) {
    for (; begin < end && strchr(" \t", *begin);)
        begin++;
    for (; begin < end && strchr(" \t", end[-1]);)
        end--;
    return (cs_str){begin, (size_t)(end - begin)};
}

static bool is_word(cs_str text, const char *word) {
    return text.length == strlen(word) && strncasecmp(text.data, word, text.length) == 0;
}

/* The name of a profile may be in quotes. */
static bool is_section(cs_str name, const char *section) {
    for (const char *at = name.data; at < name.data + name.length; at++)
        if (*at != '"' && *at != '\'' && *at != *section++)
            return false;
    return *section == '\0';
}

bool cs_ini_find(cs_str *value, const char *text, const char *section, const char *group,
                 const char *key) {
    bool has_section = false, is_in_section = false, is_in_group = false;
    ptrdiff_t outer_indent = PTRDIFF_MAX;
    for (const char *end; *text; text = end + (*end != '\0')) {
        end = strchrnul(text, '\n');
        cs_str line = trim(text, end);
        const char *mark = line.data + strcspn(line.data, *line.data == '[' ? "]\n" : "=:\n");
        if (mark >= end || strchr("#;", *line.data))
            continue;
        if (*line.data == '[') {
            is_in_section = is_section(trim(line.data + 1, mark), section);
            has_section |= is_in_section;
            outer_indent = PTRDIFF_MAX;
            continue;
        }
        cs_str name = trim(line.data, mark);
        bool is_nested = line.data - text > outer_indent;
        if (!is_nested) {
            outer_indent = line.data - text;
            is_in_group = group && is_word(name, group);
        }
        if (is_in_section && (group ? is_nested && is_in_group : !is_nested) && is_word(name, key))
            *value = trim(mark + 1, end);
    }
    return has_section;
}

typedef struct {
    const char *name;
    cs_text credentials, config;
    bool exists;
} profile;

static void profile_free(profile *self) {
    cs_text_free(&self->credentials);
    cs_text_free(&self->config);
}

static cs_str str(const char *text) {
    return (cs_str){text, strlen(text)};
}

/* The first of these variables that is set and not empty, or else `otherwise`. */
static cs_str variable(const char *const *names, cs_str otherwise) {
    for (; *names; names++) {
        const char *value = getenv(*names);
        if (value && *value)
            return str(value);
    }
    return otherwise;
}

static cs_status load_file(cs_text *text, const char *chosen_by, const char *usual) {
    const char *name = variable(CS_WORDS(chosen_by), str(usual)).data;
    const char *home = cs_starts_with(name, "~/") ? getenv("HOME") : NULL;
    cs_path path;
    CS_TRY(cs_path_printf(&path, "%s%s", home ? home : "", home ? name + 1 : name));
    cs_stat found = {0};
    if (cs_path_is_local(path.text))
        CS_TRY(cs_path_stat(&found, path.text));
    if (found.kind == CS_FILE)
        CS_TRY(cs_text_load(text, path.text));
    return CS_OK;
}

static bool find_in(cs_str *value, const cs_text *file, const char *section, const char *group,
                    const char *key) {
    return file->data && cs_ini_find(value, file->data, section, group, key);
}

/* The credentials file has the last word. */
static cs_str setting(profile *self, const char *group, const char *key) {
    cs_str value = str("");
    if (strcmp(self->name, "default") == 0)
        find_in(&value, &self->config, "default", group, key);
    self->exists |=
        find_in(&value, &self->config, cs_label_printf("profile %s", self->name).text, group, key);
    self->exists |= find_in(&value, &self->credentials, self->name, group, key);
    return value;
}

/* Values go into headers, which a line end would break. No message shows one. */
static cs_status keep(char *to, size_t capacity, cs_str value, const char *what) {
    bool is_sound = value.length < capacity;
    for (size_t i = 0; i < value.length; i++)
        is_sound &= (unsigned char)value.data[i] >= ' ';
    if (!is_sound)
        return cs_fail(CS_INVALID, "the AWS %s is too long or has a line end in it; set it again",
                       what);
    snprintf(to, capacity, "%.*s", (int)value.length, value.data);
    return CS_OK;
}
#define KEEP(array, value, what) keep(array, sizeof(array), value, what)

/* ---- Credentials ---- */

static cs_status keep_keys(cs_s3_credentials *keys, cs_str id, cs_str secret, cs_str token) {
    if (id.length == 0 || secret.length == 0)
        return cs_fail(CS_INVALID, "the AWS credentials lack their %s; set both keys",
                       id.length == 0 ? "access key ID" : "secret access key");
    CS_TRY(KEEP(keys->key_id.text, id, "access key ID"));
    CS_TRY(KEEP(keys->secret.text, secret, "secret access key"));
    return KEEP(keys->token, token, "session token");
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards what follows */
static cs_s3_settings current;
static bool is_current;
static struct {
    cs_path command; /* empty unless it has run */
    cs_s3_credentials keys;
    time_t renewal; /* 0: never */
} process;

static bool is_renewal_due(void) {
    return process.renewal != 0 && time(NULL) >= process.renewal;
}

static cs_str member(const cJSON *object, const char *key) {
    const char *value = cs_json_string(cs_json_get(object, key));
    return str(value ? value : "");
}

/* Of a time such as 2030-01-31T12:00:00.5+01:00. Short-lived credentials get half their life. */
static cs_status set_renewal(const char *expiration) {
    process.renewal = 0;
    if (!*expiration)
        return CS_OK;
    struct tm utc = {0}, zone = {0};
    const char *rest = strptime(expiration, "%Y-%m-%dT%H:%M:%S", &utc);
    if (!rest)
        return cs_fail(CS_INVALID, "credential_process gave an Expiration that is not ISO 8601");
    strptime(rest + strspn(rest, ".0123456789"), "%z", &zone);
    time_t expiry = timegm(&utc) - zone.tm_gmtoff, left = expiry - time(NULL);
    process.renewal = expiry - CS_MIN(left / 2, RENEWAL_SECONDS);
    return CS_OK;
}

/* It shares our standard input and error, so that it can ask for a code. */
static cs_status run_process(const cs_path *command) {
    process.command.text[0] = '\0';
    CS_SCOPED(cs_text) output = {0};
    CS_TRY(cs_text_allocate(&output, 64 * CS_KIB));
    FILE *pipe = popen(command->text, "re"); /* NOLINT(cert-env33-c): it is the user's command */
    if (!pipe)
        return cs_fail_errno("cannot run the profile's credential_process");
    output.length = fread(output.data, 1, output.length, pipe);
    if (pclose(pipe) != 0)
        return cs_fail(CS_SYSTEM, "the profile's credential_process failed; run it to see why");
    CS_SCOPED_JSON json = NULL;
    int64_t version;
    if (cs_json_parse_object(&json, &output) != CS_OK ||
        !cs_json_count(cs_json_get(json, "Version"), &version) || version != 1)
        return cs_fail(CS_INVALID, "the profile's credential_process gave no JSON of Version 1");
    CS_TRY(keep_keys(&process.keys, member(json, "AccessKeyId"), member(json, "SecretAccessKey"),
                     member(json, "SessionToken")));
    CS_TRY(set_renewal(member(json, "Expiration").data));
    process.command = *command;
    return CS_OK;
}

static cs_status find_keys(cs_s3_credentials *keys, profile *chosen) {
    cs_str none = str(""), id = variable(CS_WORDS("AWS_ACCESS_KEY_ID"), none);
    if (id.length > 0)
        return keep_keys(keys, id, variable(CS_WORDS("AWS_SECRET_ACCESS_KEY"), none),
                         variable(CS_WORDS("AWS_SESSION_TOKEN"), none));
    /* Keys beside a role are for assuming it, and would act as someone else. */
    for (const char *const *key = CS_WORDS("role_arn", "sso_session", "sso_start_url"); *key; key++)
        if (setting(chosen, NULL, *key).length > 0)
            return cs_fail(CS_UNSUPPORTED,
                           "the AWS profile %s has %s; use another, with credential_process = aws "
                           "configure export-credentials --profile %s",
                           chosen->name, *key, chosen->name);
    if ((id = setting(chosen, NULL, "aws_access_key_id")).length > 0)
        return keep_keys(keys, id, setting(chosen, NULL, "aws_secret_access_key"),
                         setting(chosen, NULL, "aws_session_token"));
    cs_path command;
    CS_TRY(KEEP(command.text, setting(chosen, NULL, "credential_process"), "credential_process"));
    if (!command.text[0])
        return CS_OK;
    if (strcmp(command.text, process.command.text) != 0 || is_renewal_due())
        CS_TRY(run_process(&command));
    *keys = process.keys;
    return CS_OK;
}

/* ---- The rest ---- */

bool cs_s3_is_region(const char *name) {
    return *name && !name[strspn(name, CS_WORD_CHARACTERS "-")];
}

static cs_status find_endpoint(cs_path *endpoint, profile *chosen) {
    cs_str url = setting(chosen, NULL, "endpoint_url"),
           services = setting(chosen, NULL, "services");
    find_in(&url, &chosen->config,
            cs_label_printf("services %.*s", (int)services.length, services.data).text, "s3",
            "endpoint_url");
    url = variable(CS_WORDS("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), url);
    for (; url.length > 0 && url.data[url.length - 1] == '/';)
        url.length--;
    CS_TRY(KEEP(endpoint->text, url, "endpoint"));
    if (url.length > 0 && (!cs_starts_with_any(endpoint->text, CS_WORDS("http://", "https://")) ||
                           strpbrk(endpoint->text, "@?# ")))
        return cs_fail(CS_INVALID, "the AWS endpoint must be such as https://host or "
                                   "http://host:9000; check AWS_ENDPOINT_URL and the profile");
    return CS_OK;
}

static cs_status read_settings(cs_s3_settings *self) {
    *self = (cs_s3_settings){.attempts = DEFAULT_ATTEMPTS};
    CS_SCOPED(profile)
    chosen = {.name =
                  variable(CS_WORDS("AWS_DEFAULT_PROFILE", "AWS_PROFILE"), str("default")).data};
    CS_TRY(load_file(&chosen.credentials, "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"));
    CS_TRY(load_file(&chosen.config, "AWS_CONFIG_FILE", "~/.aws/config"));
    cs_str region =
        variable(CS_WORDS("AWS_REGION", "AWS_DEFAULT_REGION"), setting(&chosen, NULL, "region"));
    if (!chosen.exists && strcmp(chosen.name, "default") != 0)
        return cs_fail(CS_INVALID, "there is no AWS profile %s; check AWS_PROFILE", chosen.name);
    CS_TRY(KEEP(self->region.text, region.length > 0 ? region : str("us-east-1"), "region"));
    if (!cs_s3_is_region(self->region.text))
        return cs_fail(CS_INVALID, "%s is not an AWS region; check AWS_REGION", self->region.text);
    CS_TRY(find_endpoint(&self->endpoint, &chosen));
    CS_TRY(KEEP(self->ca_bundle.text,
                variable(CS_WORDS("AWS_CA_BUNDLE"), setting(&chosen, NULL, "ca_bundle")),
                "CA bundle"));
    CS_TRY(KEEP(self->addressing_style.text, setting(&chosen, "s3", "addressing_style"), "style"));
    cs_str attempts =
        variable(CS_WORDS("AWS_MAX_ATTEMPTS"), setting(&chosen, NULL, "max_attempts"));
    long count = attempts.length > 0 ? strtol(attempts.data, NULL, 10) : 0;
    if (count > 0)
        self->attempts = (int)CS_MIN(count, 1000);
    return find_keys(&self->credentials, &chosen);
}

cs_status cs_s3_settings_get(cs_s3_settings *settings) {
    pthread_mutex_lock(&lock);
    cs_status status = is_current && !is_renewal_due() ? CS_OK : read_settings(&current);
    is_current = status == CS_OK;
    *settings = current;
    pthread_mutex_unlock(&lock);
    return status;
}

void cs_s3_settings_forget(bool has_expired) {
    pthread_mutex_lock(&lock);
    is_current = false;
    if (has_expired)
        process.command.text[0] = '\0';
    pthread_mutex_unlock(&lock);
}
