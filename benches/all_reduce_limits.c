/* What the machine allows an all-reduce, timed as the peers time theirs. One JSON line per size.
 *
 *   all_reduce_limits copy N BYTES...   N processes in a loopback TCP ring each send and receive
 *                                       an all-reduce's 2(N-1)/N * BYTES at once, and add nothing
 *   all_reduce_limits add N BYTES...    one process adds one buffer of BYTES to another
 */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { ROUNDS = 9, PROCESSES_MAX = 64, CHUNK = 256 << 10 };

static int processes = 1, next = -1, previous = -1;

static long checked(long result, const char *what) {
    if (result < 0 && errno != EAGAIN) {
        perror(what);
        exit(1);
    }
    return result < 0 ? 0 : result;
}

static long smallest(long a, long b, long c) { return a < b && a < c ? a : b < c ? b : c; }

static void copy(float *own, float *other, long bytes) {
    long total = 2 * (processes - 1) * bytes / processes, sent = 0, received = 0;
    while (sent < total || received < total) {
        long before = sent + received, at = sent % bytes;
        if (sent < total)
            sent += checked(send(next, (char *)own + at, smallest(total - sent, bytes - at, CHUNK),
                                 MSG_DONTWAIT), "send");
        at = received % bytes;
        if (received < total) {
            long count = recv(previous, (char *)other + at,
                              smallest(total - received, bytes - at, CHUNK), MSG_DONTWAIT);
            if (count == 0) exit(1);
            received += checked(count, "recv");
        }
        if (sent + received == before) sched_yield();
    }
}

__attribute__((noinline)) static void add(float *restrict own, float *restrict other, long bytes) {
    for (long i = 0; i < bytes / 4; i++) own[i] += other[i];
}

/* With Reno from the start, as popdist's loopback links are, since BBR would pace it. */
static int open_socket(void) {
    int opened = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
    checked(setsockopt(opened, IPPROTO_TCP, TCP_CONGESTION, "reno", 4), "setsockopt");
    return opened;
}

static void connect_pair(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    int listener = open_socket(), yes = 1;
    checked(bind(listener, (struct sockaddr *)&address, length), "bind");
    checked(listen(listener, 1), "listen");
    checked(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
    ends[0] = open_socket();
    checked(connect(ends[0], (struct sockaddr *)&address, length), "connect");
    ends[1] = checked(accept(listener, NULL, NULL), "accept");
    for (int end = 0; end < 2; end++)
        setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
    close(listener);
}

/* Returns this process's place in the ring. Two processes share one connection. */
static int fork_ring(void) {
    int links[PROCESSES_MAX][2], rank = 0;
    for (int link = 0; link < processes; link++) connect_pair(links[link]);
    while (rank + 1 < processes && checked(fork(), "fork") == 0) rank++;
    next = links[rank][0];
    previous = links[(rank + processes - 1) % processes][1];
    if (processes == 2) next = previous = links[0][rank];
    return rank;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    if (argc < 4 || atoi(argv[2]) < 2 || atoi(argv[2]) > PROCESSES_MAX) {
        fputs("usage: all_reduce_limits copy|add PROCESSES BYTES...\n", stderr);
        return 2;
    }
    void (*work)(float *, float *, long) = strcmp(argv[1], "copy") ? add : copy;
    if (work == copy) processes = atoi(argv[2]);
    int rank = work == copy ? fork_ring() : 0;
    for (int arg = 3; arg < argc; arg++) {
        long bytes = atol(argv[arg]), calls = smallest(200, 200, (16L << 20) / bytes);
        if (calls < 1) calls = 1;
        /* Some CPUs copy slowly between a kernel page and what malloc returns. */
        float *own = aligned_alloc(4096, bytes), *other = aligned_alloc(4096, bytes);
        for (long i = 0; i < bytes / 4; i++) own[i] = other[i] = 1;
        double seconds[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            for (int hop = 1; hop < processes; hop++) copy(own, other, 4);
            double start = now();
            for (long call = 0; call < calls; call++) work(own, other, bytes);
            seconds[round] = (now() - start) / calls;
        }
        qsort(seconds, ROUNDS, sizeof *seconds, ascending);
        if (rank == 0) printf("{\"bytes\": %ld, \"seconds\": %.12f}\n", bytes, seconds[ROUNDS / 2]);
        free(own);
        free(other);
    }
    wait(NULL);
    return 0;
}
