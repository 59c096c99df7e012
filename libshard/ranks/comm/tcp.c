#include "ranks/comm/tcp.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* An address that drops packets must not keep a caller from the host's other addresses. */
#define CONNECT_SECONDS 4.0

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;

static int close_keeping_errno(int fd) {
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

/* The connections of a job that has just met linger on its port, which the next job may use. */
static int open_socket(int family) {
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0)
        return close_keeping_errno(fd);
    return fd;
}

static int listen_at(const address *place) {
    bool is_v6 = place->any.sa_family == AF_INET6;
    int fd = open_socket(place->any.sa_family);
    if (fd < 0)
        return -1;
    if ((is_v6 && setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int)) != 0) ||
        bind(fd, &place->any, is_v6 ? sizeof place->v6 : sizeof place->v4) != 0 ||
        listen(fd, SOMAXCONN) != 0)
        return close_keeping_errno(fd);
    return fd;
}

int cs_tcp_listen(int port, bool everywhere) {
    in_port_t number = htons((uint16_t)port);
    if (everywhere) {
        int fd = listen_at(&(address){.v6 = {.sin6_family = AF_INET6, .sin6_port = number}});
        if (fd >= 0 || errno == EADDRINUSE)
            return fd;
        /* This host may have no IPv6. */
    }
    struct in_addr host = {htonl(everywhere ? INADDR_ANY : INADDR_LOOPBACK)};
    return listen_at(
        &(address){.v4 = {.sin_family = AF_INET, .sin_port = number, .sin_addr = host}});
}

static bool await_event(int fd, short event, double deadline) {
    for (double left; (left = deadline - cs_now()) > 0;)
        if (poll(&(struct pollfd){fd, event, 0}, 1, (int)(1000 * CS_MIN(left, 1)) + 1) > 0)
            return true;
    return false;
}

static int connect_to(const struct addrinfo *place, double deadline) {
    int fd = open_socket(place->ai_family);
    if (fd < 0 || connect(fd, place->ai_addr, place->ai_addrlen) == 0)
        return fd;
    int error = errno;
    if (error == EINPROGRESS) {
        error = ETIMEDOUT;
        if (await_event(fd, POLLOUT, deadline))
            getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    errno = error;
    return error == 0 ? fd : close_keeping_errno(fd);
}

int cs_tcp_connect(const char *host, int port, double deadline, const char **reason) {
    struct addrinfo *places, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int code = getaddrinfo(host, cs_label_printf("%d", port).text, &hints, &places);
    if (code != 0) {
        *reason = gai_strerror(code);
        errno = EHOSTUNREACH;
        return -1;
    }
    int fd = -1;
    for (const struct addrinfo *place = places; place && fd < 0; place = place->ai_next) {
        double limit = cs_now() + CONNECT_SECONDS;
        fd = connect_to(place, CS_MIN(limit, deadline));
        if (fd < 0)
            *reason = strerror(errno);
    }
    freeaddrinfo(places);
    return fd;
}

bool cs_tcp_receive(int connection, void *data, size_t size, double deadline) {
    for (size_t done = 0; done < size;) {
        if (!await_event(connection, POLLIN, deadline))
            return false;
        ssize_t got = recv(connection, (char *)data + done, size - done, 0);
        if (got == 0 || (got < 0 && errno != EAGAIN))
            return false;
        done += (size_t)CS_MAX(got, 0);
    }
    return true;
}

bool cs_tcp_send(int connection, const void *data, size_t size) {
    return send(connection, data, size, MSG_NOSIGNAL) == (ssize_t)size;
}

/* An IPv4 address becomes ::ffff:a.b.c.d, as a socket that listens for both families sees it. */
static struct in6_addr as_v6(const struct sockaddr *place) {
    struct in6_addr host = {0};
    if (place->sa_family == AF_INET6) {
        host = ((const struct sockaddr_in6 *)place)->sin6_addr;
    } else if (place->sa_family == AF_INET) {
        host.s6_addr[10] = host.s6_addr[11] = 0xff;
        memcpy(host.s6_addr + 12, &((const struct sockaddr_in *)place)->sin_addr, 4);
    }
    return host;
}

static bool is_loopback(struct in6_addr host) {
    return IN6_IS_ADDR_LOOPBACK(&host) ||
           (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET);
}

/* Tells whether an interface has the address, and gives its name unless it is loopback. */
static bool find_interface(char name[IF_NAMESIZE], const address *place) {
    name[0] = '\0';
    struct in6_addr wanted = as_v6(&place->any);
    bool found = is_loopback(wanted);
    struct ifaddrs *all;
    if (found || getifaddrs(&all) != 0)
        return found;
    for (const struct ifaddrs *each = all; each && !found; each = each->ifa_next) {
        if (!each->ifa_addr)
            continue;
        struct in6_addr own = as_v6(each->ifa_addr);
        found = memcmp(&own, &wanted, sizeof own) == 0;
        if (found && !(each->ifa_flags & IFF_LOOPBACK))
            snprintf(name, IF_NAMESIZE, "%s", each->ifa_name);
    }
    freeifaddrs(all);
    return found;
}

bool cs_tcp_peer_is_local(int connection) {
    address peer = {0};
    char unused[IF_NAMESIZE];
    return getpeername(connection, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
           find_interface(unused, &peer);
}

void cs_tcp_interface(char name[IF_NAMESIZE], int connection) {
    address own = {0};
    name[0] = '\0';
    if (getsockname(connection, &own.any, &(socklen_t){sizeof own}) == 0)
        find_interface(name, &own);
}

bool cs_tcp_names_loopback(const char *host) {
    address place = {.v4.sin_family = AF_INET};
    if (inet_pton(AF_INET, host, &place.v4.sin_addr) == 1)
        return is_loopback(as_v6(&place.any));
    return strcmp(host, "localhost") == 0 || strcmp(host, "::1") == 0;
}
