#include "common/processes.h"

#include "base/memory.h"

#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_VARIABLE "COLOTRAIN_PARENT"
#define STREAM (SOCK_STREAM | SOCK_CLOEXEC)

static const int outputs[] = {STDOUT_FILENO, STDERR_FILENO};

/* One byte, with descriptors attached. */
typedef struct {
    struct msghdr message;
    struct iovec content;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof outputs)];
} envelope;

static struct msghdr *prepare(envelope *empty) {
    *empty = (envelope){.content = {&empty->byte, 1},
                        .message = {.msg_iov = &empty->content,
                                    .msg_iovlen = 1,
                                    .msg_control = empty->control,
                                    .msg_controllen = sizeof empty->control}};
    return &empty->message;
}

/* The process at the other end; 0 if it is another user's. */
static pid_t find_peer(int line) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    bool is_known = getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
    return is_known && peer.uid == geteuid() ? peer.pid : 0;
}

/* ---- The parent ---- */

cs_status lifeline_listen(int *listener) {
    /* Binding to no name draws a free one in the abstract namespace, which leaves no file. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    socklen_t size = sizeof address;
    int fd = *listener = socket(AF_UNIX, STREAM | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(sa_family_t)) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) != 0 || listen(fd, SOMAXCONN) != 0 ||
        setenv(SOCKET_VARIABLE, address.sun_path + 1, true) != 0)
        return cs_fail_errno("cannot open a socket for the ranks");
    return CS_OK;
}

/* A rank that is not answered says so itself. */
bool lifeline_accept(int *line, pid_t *pid, int *rank, int listener, int ranks) {
    if ((*line = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) < 0)
        return false;
    envelope sent;
    struct msghdr *message = prepare(&sent);
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    *header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof outputs), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), outputs, sizeof outputs);
    if ((*pid = find_peer(*line)) && recv(*line, rank, sizeof *rank, MSG_WAITALL) == sizeof *rank &&
        *rank >= 0 && *rank < ranks && sendmsg(*line, message, MSG_NOSIGNAL) == 1)
        return true;
    close(*line);
    return false;
}

/* ---- A rank ---- */

static int own_line;

static void *die_with_parent(void *unused) {
    while (poll(&(struct pollfd){.fd = own_line, .events = POLLRDHUP}, 1, -1) < 0 && errno == EINTR)
        continue;
    raise(SIGKILL);
    return unused;
}

static bool call_parent(const char *name, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, length);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    envelope received;
    struct msghdr *message = prepare(&received);
    errno = ECONNREFUSED; /* for a parent that hangs up */
    if ((own_line = socket(AF_UNIX, STREAM, 0)) < 0 ||
        connect(own_line, (struct sockaddr *)&address, size) != 0 || !find_peer(own_line) ||
        send(own_line, &rank, sizeof rank, MSG_NOSIGNAL) < 0 ||
        recvmsg(own_line, message, MSG_CMSG_CLOEXEC) != 1)
        return false;
    const struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_len != CMSG_LEN(sizeof outputs))
        return false;
    int handed[CS_LENGTH(outputs)];
    memcpy(handed, CMSG_DATA(header), sizeof handed);
    for (size_t i = 0; i < CS_LENGTH(outputs); i++) {
        dup2(handed[i], outputs[i]);
        close(handed[i]);
    }
    return true;
}

bool has_lifeline(void) {
    return getenv(SOCKET_VARIABLE) != NULL;
}

cs_status lifeline_attach(void) {
    const char *name = getenv(SOCKET_VARIABLE);
    assert(name);
    cs_launch launch;
    CS_TRY(cs_launch_detect(&launch));
    signal(SIGTTOU, SIG_IGN); /* a rank is not in the terminal's foreground group */
    if (!call_parent(name, launch.rank))
        return cs_fail_errno("cannot reach the process that started this rank");
    pthread_t watcher;
    if ((errno = pthread_create(&watcher, NULL, die_with_parent, NULL)) != 0)
        return cs_fail_errno("cannot start a thread");
    pthread_detach(watcher);
    return CS_OK;
}

/* Success waits in the stream's buffer, which exit() writes after everything else, so a rank that
 * is killed on its way out still counts as lost. A failure may end in a signal, so it cannot wait.
 */
void lifeline_report(exit_code code) {
    FILE *stream = fdopen(own_line, "w");
    if (stream && fputc((int)code, stream) != EXIT_DONE)
        fflush(stream);
}
