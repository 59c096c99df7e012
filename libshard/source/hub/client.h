/* Requests to the Hub: redirects, who gets the token, resuming, retrying, and what refusals mean.
 */
#ifndef CS_HUB_CLIENT_H
#define CS_HUB_CLIENT_H

#include "source/hub/library.h"
#include "storage/path.h"

#define CS_UNKNOWN_SIZE UINT64_MAX
#define CS_GATED                                                                                   \
    "the model is gated; accept its terms on its page, and set HF_TOKEN to that account's token"

/* What the environment says, by the conventions of huggingface_hub. */
typedef struct {
    cs_path cache;
    cs_path endpoint;     /* without a final slash */
    cs_path token;        /* empty without one */
    bool is_token_stored; /* it comes from a login, not from a variable */
    bool is_offline;
    double stall_seconds;
    const char *ca_file, *ca_folder; /* NULL: the system's */
} cs_hub_settings;

cs_status cs_hub_settings_read(cs_hub_settings *settings);

typedef struct {
    cs_hub_settings settings;
    cs_context context;
    const char *model;    /* its name, for advice */
    const char *activity; /* for progress, as are the next two */
    uint64_t done, total;
    bool has_answered; /* the server has, at least once */
    /* Loaded by the first request. */
    const cs_hub_library *library;
    void *session;
} cs_hub_client;

typedef struct {
    const char *url;
    /* A stretch of a file; or with an unknown `end`, a whole answer, which a retry starts anew. */
    uint64_t begin, end;
    cs_status (*take)(void *user, uint64_t offset, const char *data, size_t size);
    void *user;
    /* Unless NULL, remembers where `url` led, which spares later requests the detour. */
    cs_path *redirect;
    cs_path *next_page; /* unless NULL, gets the address that the answer links to, or "" */
} cs_hub_request;

/* Fails in offline mode, and without the module. */
cs_status cs_hub_connect(cs_hub_client *client);
cs_status cs_hub_get(cs_hub_client *client, const cs_hub_request *request);
/* Passes `activity`, `done` and `total` to cs_progress. */
cs_status cs_hub_report(const cs_hub_client *client);
/* Sleeps while reporting progress, so that it can be cancelled. */
cs_status cs_hub_pause(const cs_hub_client *client, double seconds);
void cs_hub_disconnect(cs_hub_client *client);

#endif
