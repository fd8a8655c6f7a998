/* Keeps random 4 KiB reads out on many NBD exports from one thread, until it is killed.
 *
 *   crowd SOCKET COUNT DEPTH      the exports are v0, v1, ...
 *
 * fio takes a thread for each export, and a thousand of those measure the CPU scheduler.
 */
#include <endian.h>
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { BLOCK = 4096, REPLY = 16 + BLOCK, MAX_DEPTH = 128, EVENTS = 64 };

struct __attribute__((packed)) request { uint32_t magic, flags_and_type; uint64_t cookie, offset; uint32_t length; };

struct client { int socket; uint64_t blocks; size_t into_reply; };

static void put(int socket, const void *data, size_t size) {
    if (send(socket, data, size, 0) != (ssize_t)size) err(1, "send");
}

static void get(int socket, void *data, size_t size) {
    if (recv(socket, data, size, MSG_WAITALL) != (ssize_t)size) errx(1, "the handshake failed");
}

static struct client join(const char *path, int number) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int server = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(server, (struct sockaddr *)&address, sizeof address)) err(1, "%s", path);
    char greeting[18], choice[40] = "\0\0\0\3IHAVEOPT\0\0\0\1"; /* no padding; NBD_OPT_EXPORT_NAME */
    choice[19] = sprintf(choice + 20, "v%d", number);
    uint64_t size_and_flags[2];
    get(server, greeting, sizeof greeting);
    put(server, choice, 20 + choice[19]);
    get(server, size_and_flags, 10);
    return (struct client){server, be64toh(size_and_flags[0]) / BLOCK, 0};
}

static void ask(struct client *client, int count) {
    static uint64_t cookie;
    struct request requests[MAX_DEPTH];
    for (int i = 0; i < count; i++)
        requests[i] = (struct request){htobe32(0x25609513), 0, cookie++,
                                       htobe64(random() % client->blocks * BLOCK), htobe32(BLOCK)};
    if (count) put(client->socket, requests, count * sizeof *requests);
}

/* Returns how many replies this completed. */
static int take(struct client *client) {
    static char data[MAX_DEPTH * REPLY];
    ssize_t size = recv(client->socket, data, sizeof data, 0);
    if (size <= 0) errx(1, "the server closed a connection");
    for (ssize_t at = (REPLY - client->into_reply) % REPLY; at + 8 <= size; at += REPLY)
        if (memcmp(data + at, "\x67\x44\x66\x98\0\0\0\0", 8)) errx(1, "a read failed");
    size += client->into_reply;
    client->into_reply = size % REPLY;
    return size / REPLY;
}

int main(int argc, char **argv) {
    int count = argc == 4 ? atoi(argv[2]) : 0, depth = count ? atoi(argv[3]) : 0, poller = epoll_create1(0);
    if (count < 1 || depth < 1 || depth > MAX_DEPTH) errx(2, "usage: crowd SOCKET COUNT DEPTH (at most %d)", MAX_DEPTH);
    struct client *clients = calloc(count, sizeof *clients);
    for (int i = 0; i < count; i++) {
        clients[i] = join(argv[1], i);
        epoll_ctl(poller, EPOLL_CTL_ADD, clients[i].socket, &(struct epoll_event){EPOLLIN, {.ptr = &clients[i]}});
    }
    for (int i = 0; i < count; i++) ask(&clients[i], depth);
    for (struct epoll_event events[EVENTS];;)
        for (int i = 0, ready = epoll_wait(poller, events, EVENTS, -1); i < ready; i++)
            ask(events[i].data.ptr, take(events[i].data.ptr));
}
