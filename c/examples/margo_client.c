/*
 * A client of a Margo service, with no Mercury in it: margo_client ADDRESS, as Mercury spells that. The
 * server may be Margo's, or examples/mercury_sum.rs. It checks each result, and prints "ok".
 */
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PROVIDER = 7, LEN = 1000000 };

static petasos_peer *server;
static petasos_writer *args;
static petasos_reader *reply;

static void check(petasos_status status) {
    if (status != PETASOS_OK) {
        fprintf(stderr, "margo_client: %s\n", petasos_error_text());
        exit(1);
    }
}

static void expect(bool holds) {
    check(petasos_reader_finish(reply));
    if (!holds) check(petasos_fail(PETASOS_OTHER, "a result is wrong"));
}

static void forward(const char *name) {
    petasos_rpc *rpc;
    check(petasos_rpc_new(name, &rpc));
    check(petasos_rpc_set_service(rpc, PROVIDER));
    check(petasos_peer_call(server, rpc, args, PETASOS_DEFAULT_TIMEOUT, reply));
    petasos_writer_clear(args);
    petasos_rpc_free(rpc);
}

int main(int argc, char **argv) {
    static uint8_t bytes[LEN];
    char addr[PETASOS_ADDR_SIZE];
    petasos_engine *engine;
    if (argc != 2) {
        fputs("usage: margo_client ADDRESS\n", stderr);
        return 2;
    }
    check(petasos_mercury_from_text(argv[1], addr, sizeof addr));
    check(petasos_engine_new(NULL, &engine));
    check(petasos_engine_peer(engine, addr, &server));
    check(petasos_writer_new(&args));
    check(petasos_reader_new(&reply));

    /* ((int32_t)(x))((int32_t)(y)) -> int32_t */
    int32_t sum;
    petasos_write_i32(args, 50);
    petasos_write_i32(args, -8);
    forward("sum");
    petasos_read_i32(reply, &sum);
    expect(sum == 42);

    /* hg_string_t -> hg_string_t */
    const char *greeting;
    petasos_write_string(args, "Margo");
    forward("greet");
    petasos_read_string(reply, &greeting);
    expect(strcmp(greeting, "hello, Margo") == 0);

    /* ((uint64_t)(size))((hg_bulk_t)(bulk)) -> uint64_t: inverts the bytes, and adds up the old ones. */
    petasos_memory *memory;
    const petasos_handle *handle;
    uint64_t total;
    check(petasos_memory_new(memset(bytes, 3, LEN), LEN, &memory));
    check(petasos_engine_expose(engine, memory, PETASOS_READ_WRITE, &handle));
    petasos_write_u64(args, LEN);
    petasos_write_handle(args, handle);
    forward("flip");
    check(petasos_memory_free(memory));
    petasos_read_u64(reply, &total);
    expect(total == 3 * LEN && bytes[0] == 0xfc && memcmp(bytes, bytes + 1, LEN - 1) == 0);

    puts("ok");
    petasos_reader_free(reply);
    petasos_writer_free(args);
    petasos_peer_free(server);
    petasos_engine_free(engine);
    return 0;
}
