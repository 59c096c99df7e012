/* The TCP that the rendezvous needs. Every socket is non-blocking, and closed on exec. */
#ifndef CS_COMM_TCP_H
#define CS_COMM_TCP_H

#include "base/status.h"

#include <net/if.h>

/* Listens on 127.0.0.1, or with `everywhere` on all of this host's IPv4 and IPv6 addresses.
 * Returns the socket, or -1 with errno set. */
int cs_tcp_listen(int port, bool everywhere);

/* Tries each address of `host` in turn, and none past `deadline`, which is in cs_now's time.
 * Returns the socket, or -1 with errno set, and the reason for the last failure in words. */
int cs_tcp_connect(const char *host, int port, double deadline, const char **reason);

/* Returns false if the peer closes the connection first, or at the deadline. */
bool cs_tcp_receive(int connection, void *data, size_t size, double deadline);
/* For a message that fits the socket's empty buffer, so that there is nothing to wait for. */
bool cs_tcp_send(int connection, const void *data, size_t size);

/* Whether the other end has one of this host's own addresses. */
bool cs_tcp_peer_is_local(int connection);
/* The network interface that has this end's address; empty for loopback, or if none has. */
void cs_tcp_interface(char name[IF_NAMESIZE], int connection);

/* Whether `host` means loopback on every machine. A machine's own name does not, although Debian
 * resolves it to 127.0.1.1 there. */
bool cs_tcp_names_loopback(const char *host);

#endif
