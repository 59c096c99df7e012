/* What the environment and the profile files say, by the conventions of the AWS command line. */
#ifndef CS_S3_SETTINGS_H
#define CS_S3_SETTINGS_H

#include "base/path.h"

typedef struct {
    cs_label key_id; /* empty: requests go unsigned, which public buckets allow */
    cs_label secret;
    char token[16384];
} cs_s3_credentials;

typedef struct {
    cs_s3_credentials credentials;
    cs_label region;
    cs_path endpoint;  /* without a final slash; empty for AWS itself */
    cs_path ca_bundle; /* empty: the system's */
    cs_label addressing_style;
    int attempts;
} cs_s3_settings;

/* They are read once, and again after cs_s3_settings_forget or when the credentials expire. */
cs_status cs_s3_settings_get(cs_s3_settings *settings);
/* What credential_process gave is kept until it expires, unless `has_expired` says that it has. */
void cs_s3_settings_forget(bool has_expired);

/* A region becomes part of a host's name, so it must be one label of one. */
bool cs_s3_is_region(const char *name);

/* Finds `key` in a section of a profile file, whose lines end in LF; or with a `group`, among the
 * indented keys below that one. It leaves `value` as it is if there is none, and tells whether the
 * section is there. */
bool cs_ini_find(cs_str *value, const char *text, const char *section, const char *group,
                 const char *key);

#endif
