/* A server and its client in one process: a call that blocks, one that fails, and several at once. */
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT 4

static void check(petasos_status status) {
    if (status != PETASOS_OK) {
        fprintf(stderr, "hello: %s\n", petasos_error_text());
        exit(1);
    }
}

/* In Rust this is an Rpc<(String, u32), String>. */
static petasos_status greet(const petasos_call *call, petasos_reader *args, petasos_writer *reply,
                            void *greeting) {
    const char *name;
    uint32_t number;
    char text[100];
    (void)call;

    /* A failed read fails all that follow, so one check is enough. */
    petasos_read_string(args, &name);
    petasos_read_u32(args, &number);
    petasos_status status = petasos_reader_finish(args);
    if (status != PETASOS_OK) return status;
    if (name[0] == '\0') return petasos_fail(PETASOS_INVALID_INPUT, "the name is empty");

    snprintf(text, sizeof text, "%s, %s %u", (const char *)greeting, name, (unsigned)number);
    return petasos_write_string(reply, text);
}

/* A failed write fails the call that takes the writer. */
static void arguments(petasos_writer *args, const char *name, uint32_t number) {
    petasos_writer_clear(args);
    petasos_write_string(args, name);
    petasos_write_u32(args, number);
}

static void expect_greeting(petasos_reader *reply, const char *name, size_t number) {
    const char *text;
    char expected[100];
    petasos_read_string(reply, &text);
    check(petasos_reader_finish(reply));
    snprintf(expected, sizeof expected, "hello, %s %zu", name, number);
    if (strcmp(text, expected) != 0) check(petasos_fail(PETASOS_OTHER, "the greeting is wrong"));
    puts(text);
}

int main(void) {
    static char greeting[] = "hello";
    petasos_engine *server, *client;
    petasos_rpc *rpc;
    petasos_peer *peer;
    petasos_writer *args;
    petasos_reader *reply;
    const char *addr;

    check(petasos_rpc_new("example.greet", &rpc));
    check(petasos_engine_new("tcp://", &server));
    check(petasos_engine_register(server, rpc, greet, greeting));
    check(petasos_engine_addr(server, &addr));

    check(petasos_engine_new(NULL, &client));
    check(petasos_engine_peer(client, addr, &peer));
    check(petasos_writer_new(&args));
    check(petasos_reader_new(&reply));

    arguments(args, "world", 1);
    check(petasos_peer_call(peer, rpc, args, PETASOS_DEFAULT_TIMEOUT, reply));
    expect_greeting(reply, "world", 1);

    arguments(args, "", 2);
    if (petasos_peer_call(peer, rpc, args, PETASOS_DEFAULT_TIMEOUT, reply) != PETASOS_INVALID_INPUT)
        check(petasos_fail(PETASOS_OTHER, "the server took an empty name"));
    printf("the server says that %s\n", petasos_error_text());

    /* Calls that are started together travel together. */
    petasos_pending *calls[COUNT];
    for (uint32_t i = 0; i < COUNT; i++) {
        arguments(args, "rank", i);
        check(petasos_peer_call_start(peer, rpc, args, PETASOS_DEFAULT_TIMEOUT, &calls[i]));
    }
    for (int left = COUNT; left > 0; left--) {
        size_t i;
        check(petasos_pending_wait_any(client, calls, COUNT, PETASOS_DEFAULT_TIMEOUT, &i));
        check(petasos_pending_wait(calls[i], reply));
        calls[i] = NULL;
        expect_greeting(reply, "rank", i);
    }

    petasos_reader_free(reply);
    petasos_writer_free(args);
    petasos_peer_free(peer);
    petasos_rpc_free(rpc);
    petasos_engine_free(client);
    petasos_engine_free(server);
    return 0;
}
