/*
 * A client of the blobstore daemon, which is written in Rust. Its RPCs are in
 * examples/blobstore/protocol.rs.
 */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <inttypes.h>
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* A daemon that has died or stopped is noticed long before this, by its silence. */
#define PATIENCE_MS (24 * 3600 * 1000)

static const char usage[] =
    "usage: blobstore_client TARGET put NAME FILE | get NAME FILE | list | delete NAME\n"
    "A TARGET is a daemon's address, or @FILE for its address file.\n";

static petasos_engine *engine;
static petasos_peer *store;
static petasos_writer *args;
static petasos_reader *reply;

static void die(const char *what, const char *why) {
    fprintf(stderr, "blobstore_client: %s: %s\n", what, why);
    exit(1);
}

static void check(petasos_status status) {
    if (status != PETASOS_OK) die("failed", petasos_error_text());
}

static petasos_status call(const char *name) {
    petasos_rpc *rpc;
    check(petasos_rpc_new(name, &rpc));
    petasos_status status = petasos_peer_call(store, rpc, args, PATIENCE_MS, reply);
    petasos_rpc_free(rpc);
    petasos_writer_clear(args);
    return status;
}

/* Calls an RPC that takes a blob's name and a handle, and returns once the bytes are ours again. */
static void call_with(const char *rpc, const char *name, void *bytes, size_t len,
                      petasos_access access) {
    petasos_memory *memory;
    const petasos_handle *handle;
    check(petasos_memory_new(bytes, len, &memory));
    check(petasos_engine_expose(engine, memory, access, &handle));
    petasos_write_string(args, name);
    petasos_write_handle(args, handle);
    petasos_status status = call(rpc);
    check(petasos_memory_free(memory));
    check(status);
}

static void *allocate(size_t len) {
    void *bytes = calloc(len ? len : 1, 1);
    if (!bytes) die("cannot hold the blob", strerror(errno));
    return bytes;
}

/* Prints each blob; or if there is a name, finds the size of that one. */
static uint64_t list(const char *wanted) {
    size_t count;
    uint64_t found = 0;
    check(call("blobstore.list")); /* () -> Vec<(String, u64)> */
    check(petasos_read_len(reply, &count));
    while (count--) {
        const char *name;
        uint64_t size;
        petasos_read_string(reply, &name);
        check(petasos_read_u64(reply, &size));
        if (!wanted) printf("%s\t%" PRIu64 "\n", name, size);
        else if (strcmp(name, wanted) == 0) found = size;
    }
    check(petasos_reader_finish(reply));
    return found;
}

static void put(const char *name, const char *path) {
    struct stat about;
    if (stat(path, &about) != 0) die(path, strerror(errno));
    if (!S_ISREG(about.st_mode)) die(path, "it is not a regular file");
    FILE *file = fopen(path, "rb");
    if (!file) die(path, strerror(errno));
    size_t len = (size_t)about.st_size;
    void *bytes = allocate(len);
    if (fread(bytes, 1, len, file) != len) die(path, "cannot read all of it");
    fclose(file);
    call_with("blobstore.put", name, bytes, len, PETASOS_READ); /* (String, RemoteRead) -> () */
    free(bytes);
}

/* If the blob grows between the two calls, the daemon finds too little room, and says so. */
static void get(const char *name, const char *path) {
    uint64_t room = list(name), len;
    void *bytes = allocate(room);
    call_with("blobstore.get", name, bytes, room, PETASOS_WRITE); /* (String, RemoteWrite) -> u64 */
    check(petasos_read_u64(reply, &len));
    if (len > room) die(name, "the daemon claims more bytes than it had room for");
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(bytes, 1, len, file) != len || fclose(file) != 0) die(path, strerror(errno));
    free(bytes);
}

static void delete_blob(const char *name) {
    bool existed;
    petasos_write_string(args, name);
    check(call("blobstore.delete")); /* String -> bool */
    check(petasos_read_bool(reply, &existed));
    if (!existed) die(name, "there is no such blob");
}

int main(int argc, char **argv) {
    char found[PETASOS_ADDR_SIZE];
    const char *verb = argc > 2 ? argv[2] : "";
    bool is_put = argc == 5 && !strcmp(verb, "put"), is_get = argc == 5 && !strcmp(verb, "get");
    bool is_list = argc == 3 && !strcmp(verb, "list"), is_delete = argc == 4 && !strcmp(verb, "delete");
    if (!is_put && !is_get && !is_list && !is_delete) {
        fputs(usage, stderr);
        return 2;
    }
    const char *addr = argv[1];
    if (addr[0] == '@') {
        check(petasos_addr_file_read(addr + 1, 10000, found, sizeof found));
        addr = found;
    }

    /* For a put it listens, so that the daemon's replica can pull from it too. */
    petasos_builder *builder;
    check(petasos_builder_new(&builder));
    if (is_put) check(petasos_builder_listen_facing(builder, addr));
    check(petasos_builder_build(builder, NULL, NULL, &engine));
    petasos_builder_free(builder);
    check(petasos_engine_peer(engine, addr, &store));
    check(petasos_writer_new(&args));
    check(petasos_reader_new(&reply));

    if (is_put) put(argv[3], argv[4]);
    if (is_get) get(argv[3], argv[4]);
    if (is_list) list(NULL);
    if (is_delete) delete_blob(argv[3]);

    petasos_reader_free(reply);
    petasos_writer_free(args);
    petasos_peer_free(store);
    petasos_engine_free(engine);
    return 0;
}
