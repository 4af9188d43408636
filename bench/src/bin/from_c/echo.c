/* The C side of the comparison. It has the command line of `main.rs`, and does the same work. */
#define _POSIX_C_SOURCE 200809L
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MOST_IN_FLIGHT 64

static petasos_rpc *rpc;
static petasos_peer *peer;
static petasos_writer *args;
static petasos_reader *reply;

static void check(petasos_status status) {
    if (status == PETASOS_OK) return;
    fprintf(stderr, "%s\n", petasos_error_text());
    exit(1);
}

static petasos_status echo(const petasos_call *call, petasos_reader *from, petasos_writer *to,
                           void *data) {
    const void *bytes;
    size_t len;
    (void)call, (void)data;
    petasos_read_bytes(from, &bytes, &len);
    petasos_write_bytes(to, bytes, len);
    return petasos_reader_finish(from);
}

static const petasos_writer *request(uint64_t number) {
    petasos_writer_clear(args);
    petasos_write_bytes(args, &number, sizeof number);
    return args;
}

static void check_reply(uint64_t number) {
    const void *bytes;
    size_t len;
    petasos_read_bytes(reply, &bytes, &len);
    check(petasos_reader_finish(reply));
    if (len != sizeof number || memcmp(bytes, &number, sizeof number) != 0)
        check(petasos_fail(PETASOS_OTHER, "a reply is not its request"));
}

static void perform(uint64_t count, uint64_t in_flight) {
    petasos_pending *pending[MOST_IN_FLIGHT];
    for (uint64_t first = 0; first < count; first += in_flight) {
        if (in_flight == 1) {
            check(petasos_peer_call(peer, rpc, request(first), PETASOS_DEFAULT_TIMEOUT, reply));
            check_reply(first);
            continue;
        }
        for (uint64_t i = 0; i < in_flight; i++)
            check(petasos_peer_call_start(peer, rpc, request(first + i), PETASOS_DEFAULT_TIMEOUT,
                                          &pending[i]));
        for (uint64_t i = 0; i < in_flight; i++) {
            check(petasos_pending_wait(pending[i], reply));
            check_reply(first + i);
        }
    }
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    bool serves = argc == 2 && !strcmp(argv[1], "serve");
    uint64_t count = argc == 5 ? strtoull(argv[3], NULL, 10) : 0;
    uint64_t in_flight = argc == 5 ? strtoull(argv[4], NULL, 10) : 0;
    if (!serves && (in_flight < 1 || in_flight > MOST_IN_FLIGHT)) {
        fputs("usage: echo serve | call ADDRESS COUNT IN_FLIGHT\n", stderr);
        return 2;
    }
    petasos_builder *builder;
    petasos_engine *engine;
    check(petasos_rpc_new("bench.echo", &rpc));
    check(petasos_builder_new(&builder));
    check(petasos_builder_background(builder, false));
    if (serves) check(petasos_builder_listen(builder, "shm://"));
    check(petasos_builder_build(builder, NULL, NULL, &engine));

    if (serves) {
        const char *addr;
        check(petasos_engine_register(engine, rpc, echo, NULL));
        check(petasos_engine_addr(engine, &addr));
        puts(addr);
        fflush(stdout);
        check(petasos_engine_closed(engine, PETASOS_DEFAULT_TIMEOUT));
    } else {
        check(petasos_engine_peer(engine, argv[2], &peer));
        check(petasos_writer_new(&args));
        check(petasos_reader_new(&reply));
        perform(count / 10, in_flight);
        double start = seconds();
        perform(count, in_flight);
        printf("%f\n", count / (seconds() - start));
    }
    return petasos_engine_free(engine);
}
