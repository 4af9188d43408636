/*
 * The C side of the tests between languages: interop server ADDR_FILE | client ADDRESS. interop.rs has
 * the same command line and RPCs, and their types.
 *
 * interop types ADDRESS calls the RPCs that only these two serve, with values of every type.
 */
#include "check.h"

enum { BUFFER_SIZE = 1 << 16, NUMBERS = 100 };

static petasos_rpc *define(const char *name) {
    OK(petasos_rpc_free(rpc));
    OK(petasos_rpc_new(name, &rpc));
    if (!strcmp(name, "interop.sample")) OK(petasos_rpc_set_version(rpc, 2));
    if (!strcmp(name, "interop.sample")) OK(petasos_rpc_set_service(rpc, 3));
    if (!strcmp(name, "interop.refuse")) OK(petasos_rpc_set_app_errors(rpc));
    return rpc;
}

static void write_refusal(petasos_writer *to, uint32_t variant) {
    petasos_write_variant(to, variant);
    if (variant == 0) petasos_write_string(to, "it");
    else petasos_write_error(to, petasos_fail(PETASOS_IO, "no disk"));
}

static bool is_refusal(petasos_reader *from, uint32_t expected) {
    uint32_t variant;
    petasos_status status;
    const char *name;
    if (petasos_read_variant(from, &variant) || variant != expected) return false;
    if (variant == 0) return !petasos_read_string(from, &name) && !strcmp(name, "it");
    petasos_fail(PETASOS_OTHER, "an earlier error");
    return !petasos_read_error(from, &status) && status == PETASOS_IO &&
           !strcmp(petasos_error_text(), "no disk");
}

static void write_sample(petasos_writer *to) {
    uint16_t numbers[NUMBERS];
    for (uint16_t i = 0; i < NUMBERS; i++) numbers[i] = i;
    petasos_write_bool(to, true);
    petasos_write_u8(to, 0xf1);
    petasos_write_u16(to, 0xf102);
    petasos_write_u32(to, 0xf1020304);
    petasos_write_u64(to, 0xf102030405060708);
    petasos_write_i8(to, -2);
    petasos_write_i16(to, -300);
    petasos_write_i32(to, -70000);
    petasos_write_i64(to, -5000000000);
    petasos_write_f32(to, 1.5f);
    petasos_write_f64(to, -2.25e100);
    petasos_write_string(to, "πέτασος");
    petasos_write_bytes(to, "a\0b", 3);
    petasos_write_raw(to, "eleven byte", 11);
    petasos_write_len(to, NUMBERS);
    petasos_write_raw(to, numbers, sizeof numbers);
    petasos_write_option(to, false);
    petasos_write_option(to, true);
    petasos_write_u8(to, 9);
    petasos_write_option(to, true);
    petasos_write_string(to, "some");
    write_refusal(to, 1);
    petasos_write_len(to, 1);
    petasos_write_string(to, "key");
    petasos_write_i8(to, -1);
}

static bool is_sample(petasos_reader *from) {
    bool same = true;
#define EXPECT(read, type, value)                                                                  \
    do {                                                                                           \
        type it;                                                                                   \
        same &= petasos_read_##read(from, &it) == PETASOS_OK && it == (value);                     \
    } while (0)
    uint16_t numbers[NUMBERS];
    const char *text;
    const void *bytes;
    char digest[11];
    size_t len;
    EXPECT(bool, bool, true);
    EXPECT(u8, uint8_t, 0xf1);
    EXPECT(u16, uint16_t, 0xf102);
    EXPECT(u32, uint32_t, 0xf1020304);
    EXPECT(u64, uint64_t, 0xf102030405060708);
    EXPECT(i8, int8_t, -2);
    EXPECT(i16, int16_t, -300);
    EXPECT(i32, int32_t, -70000);
    EXPECT(i64, int64_t, -5000000000);
    EXPECT(f32, float, 1.5f);
    EXPECT(f64, double, -2.25e100);
    same &= !petasos_read_string(from, &text) && !strcmp(text, "πέτασος");
    same &= !petasos_read_bytes(from, &bytes, &len) && len == 3 && !memcmp(bytes, "a\0b", 3);
    same &= !petasos_read_raw(from, digest, 11) && !memcmp(digest, "eleven byte", 11);
    EXPECT(len, size_t, NUMBERS);
    same &= !petasos_read_raw(from, numbers, sizeof numbers);
    for (uint16_t i = 0; i < NUMBERS && same; i++) same = numbers[i] == i;
    EXPECT(option, bool, false);
    EXPECT(option, bool, true);
    EXPECT(u8, uint8_t, 9);
    EXPECT(option, bool, true);
    same &= !petasos_read_string(from, &text) && !strcmp(text, "some");
    same &= is_refusal(from, 1);
    EXPECT(len, size_t, 1);
    same &= !petasos_read_string(from, &text) && !strcmp(text, "key");
    EXPECT(i8, int8_t, -1);
    return same && !petasos_reader_finish(from);
}

HANDLER(add) {
    int32_t a, b;
    petasos_read_i32(args, &a);
    petasos_read_i32(args, &b);
    petasos_write_i64(reply, (int64_t)a + b);
    return petasos_reader_finish(args);
}

HANDLER(greet) {
    const char *name;
    petasos_read_string(args, &name);
    char *text = malloc(strlen(name) + sizeof "hello, ");
    CHECK(text != NULL);
    petasos_write_string(reply, strcat(strcpy(text, "hello, "), name));
    free(text);
    return petasos_reader_finish(args);
}

/* Adds up the memory behind the last argument; or if there is no `sum`, fills it with `byte`. */
static petasos_status stream(const petasos_call *call, petasos_reader *args, petasos_pool *pool,
                             uint64_t *sum, uint8_t byte) {
    const petasos_handle *theirs;
    const petasos_peer *caller;
    petasos_memory *buffer;
    void *bytes;
    uint64_t len;
    petasos_read_handle(args, sum ? PETASOS_READ : PETASOS_WRITE, &theirs);
    petasos_status status = petasos_reader_finish(args);
    if (status || (status = petasos_pool_get(pool, DEFAULT, &buffer))) return status;
    OK(petasos_call_peer(call, &caller));
    OK(petasos_handle_len(theirs, &len));
    OK(petasos_memory_data(buffer, &bytes, NULL));
    memset(bytes, byte, BUFFER_SIZE);
    for (uint64_t at = 0; at < len && !status; at += BUFFER_SIZE) {
        uint64_t part = len - at < BUFFER_SIZE ? len - at : BUFFER_SIZE;
        status = sum ? petasos_peer_pull(caller, theirs, at, buffer, 0, part, DEFAULT)
                     : petasos_peer_push(caller, buffer, 0, theirs, at, part, DEFAULT);
        for (size_t i = 0; sum && !status && i < part; i++) *sum += ((uint8_t *)bytes)[i];
    }
    OK(petasos_memory_free(buffer));
    return status;
}

HANDLER(sum) {
    uint64_t total = 0;
    petasos_status status = stream(call, args, data, &total, 0);
    return status ? status : petasos_write_u64(reply, total);
}

HANDLER(fill) {
    uint8_t byte;
    petasos_read_u8(args, &byte);
    return stream(call, args, data, NULL, byte);
}

HANDLER(fail) {
    return petasos_fail(PETASOS_OTHER, "no luck");
}

HANDLER(sample) {
    if (!is_sample(args)) return petasos_fail(PETASOS_OTHER, "the sample differs");
    write_sample(reply);
    return PETASOS_OK;
}

HANDLER(refuse) {
    uint32_t variant;
    petasos_read_u32(args, &variant);
    write_refusal(reply, variant);
    return PETASOS_APP_ERROR;
}

static void serve(const char *path) {
    petasos_pool *pool;
    OK(petasos_engine_new("tcp://127.0.0.1:0", &server));
    OK(petasos_engine_pool(server, 4, BUFFER_SIZE, &pool));
    OK(petasos_engine_register(server, define("interop.add"), add, NULL));
    OK(petasos_engine_register(server, define("interop.greet"), greet, NULL));
    OK(petasos_engine_register_blocking(server, define("interop.sum"), sum, pool));
    OK(petasos_engine_register_blocking(server, define("interop.fill"), fill, pool));
    OK(petasos_engine_register(server, define("interop.fail"), fail, NULL));
    OK(petasos_engine_register(server, define("interop.sample"), sample, NULL));
    OK(petasos_engine_register(server, define("interop.refuse"), refuse, NULL));
    OK(petasos_engine_shutdown_on_signals(server, 1000));
    OK(petasos_addr_file_write(path, server));
    OK(petasos_engine_closed(server, DEFAULT));
    OK(petasos_engine_free(server));
    OK(petasos_pool_free(pool));
}

static petasos_status call(const char *name) {
    petasos_status status = petasos_peer_call(peer, define(name), in, DEFAULT, out);
    OK(petasos_writer_clear(in));
    return status;
}

static int64_t added(int32_t a, int32_t b) {
    int64_t result;
    OK(petasos_write_i32(in, a));
    OK(petasos_write_i32(in, b));
    OK(call("interop.add"));
    OK(petasos_read_i64(out, &result));
    OK(petasos_reader_finish(out));
    return result;
}

static void check_memory(size_t len) {
    uint8_t *bytes = len ? malloc(len) : NULL;
    petasos_memory *memory;
    const petasos_handle *handle;
    uint64_t total = 0;
    for (size_t i = 0; i < len; i++) total += bytes[i] = (uint8_t)(i % 251);
    OK(petasos_memory_new(bytes, len, &memory));
    OK(petasos_engine_expose(client, memory, PETASOS_READ, &handle));
    OK(petasos_write_handle(in, handle));
    OK(call("interop.sum"));
    CHECK(number_in(out) == total);
    OK(petasos_memory_reclaim(memory, DEFAULT));

    OK(petasos_engine_expose(client, memory, PETASOS_WRITE, &handle));
    OK(petasos_write_u8(in, 0xa5));
    OK(petasos_write_handle(in, handle));
    OK(call("interop.fill"));
    OK(petasos_reader_finish(out));
    OK(petasos_memory_free(memory));
    for (size_t i = 0; i < len; i++) CHECK(bytes[i] == 0xa5);
    free(bytes);
}

static void check_service(void) {
    const char *text;
    CHECK(added(INT32_MAX, INT32_MAX) == 4294967294 && added(-44, 2) == -42);
    OK(petasos_write_string(in, "Ἑρμῆς"));
    OK(call("interop.greet"));
    CHECK(petasos_read_string(out, &text) == PETASOS_OK && !strcmp(text, "hello, Ἑρμῆς"));
    check_memory(0);
    check_memory(100);
    check_memory(1000003);
    CHECK(call("interop.fail") == PETASOS_OTHER && petasos_error_is_from_handler());
    CHECK(!strcmp(petasos_error_text(), "no luck"));
}

static void check_types(void) {
    write_sample(in);
    OK(call("interop.sample"));
    CHECK(is_sample(out));
    for (uint32_t variant = 0; variant < 2; variant++) {
        OK(petasos_write_u32(in, variant));
        CHECK(call("interop.refuse") == PETASOS_APP_ERROR && petasos_error_may_have_run());
        CHECK(is_refusal(out, variant));
        OK(petasos_reader_finish(out));
    }
    petasos_rpc *plain;
    OK(petasos_rpc_new("interop.refuse", &plain));
    OK(petasos_write_u32(in, 0));
    FAILS(petasos_peer_call(peer, plain, in, DEFAULT, out), PETASOS_ENCODING, "set_app_errors");
    OK(petasos_rpc_free(plain));
}

static void visit(const char *addr, void (*check_all)(void)) {
    OK(petasos_engine_new(NULL, &client));
    OK(petasos_engine_peer(client, addr, &peer));
    OK(petasos_writer_new(&in));
    OK(petasos_reader_new(&out));
    check_all();
    OK(petasos_reader_free(out));
    OK(petasos_writer_free(in));
    OK(petasos_peer_free(peer));
    OK(petasos_engine_free(client));
    puts("ok");
}

int main(int argc, char **argv) {
    const char *role = argc == 3 ? argv[1] : "";
    if (!strcmp(role, "server")) serve(argv[2]);
    else if (!strcmp(role, "client")) visit(argv[2], check_service);
    else if (!strcmp(role, "types")) visit(argv[2], check_types);
    else {
        fputs("usage: interop server ADDR_FILE | client ADDRESS | types ADDRESS\n", stderr);
        return 2;
    }
    return petasos_rpc_free(rpc);
}
