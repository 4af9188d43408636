/* Writers and readers, with bad input. interop.c checks each type against Rust's. */
#include "check.h"

/* Gives the test the arguments that it wrote, to read. */
static petasos_reader *sent(void) {
    if (held.responder) OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    else OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    OK(petasos_peer_notify(peer, rpc, in, DEFAULT));
    OK(petasos_writer_clear(in));
    await(&begun);
    return held.args;
}

static void done(void) {
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    held.responder = NULL;
}

static void failed_write_fails_the_call_until_the_writer_is_cleared(void) {
    OK(petasos_engine_register(server, rpc, increment, NULL));
    number(in, 1);
    FAILS(petasos_write_string(in, NULL), PETASOS_INVALID_INPUT, "null pointer");
    FAILS(petasos_write_u8(in, 1), PETASOS_INVALID_INPUT, "the string is a null pointer");
    FAILS(petasos_peer_call(peer, rpc, in, DEFAULT, out), PETASOS_INVALID_INPUT, "the string");
    CHECK(counter(client, "calls_started") == 0);
    OK(petasos_peer_call(peer, rpc, number(in, 1), DEFAULT, out));

    FAILS(petasos_write_bytes(in, NULL, 1), PETASOS_INVALID_INPUT, "null pointer");
    OK(petasos_writer_clear(in));
    FAILS(petasos_write_raw(in, "", SIZE_MAX), PETASOS_INVALID_INPUT, "cannot have a length");
    OK(petasos_writer_clear(in));
    FAILS(petasos_write_handle(in, NULL), PETASOS_INVALID_INPUT, "handle is a null pointer");
}

static void failed_read_fails_all_that_follow(void) {
    uint32_t wide = 1;
    uint8_t narrow = 1;
    const char *text = NULL;
    OK(petasos_write_u8(in, 7));
    petasos_reader *args = sent();
    FAILS(petasos_read_u32(args, &wide), PETASOS_ENCODING, "end too early");
    FAILS(petasos_read_u8(args, &narrow), PETASOS_ENCODING, "end too early");
    FAILS(petasos_read_string(args, &text), PETASOS_ENCODING, "end too early");
    FAILS(petasos_reader_finish(args), PETASOS_ENCODING, "end too early");
    CHECK(wide == 0 && narrow == 0 && !strcmp(text, ""));
    done();
}

static void malformed_values_are_errors(void) {
    const petasos_handle *handle;
    const char *text;
    const void *bytes;
    char raw[300];
    size_t len;
    bool flag;
    OK(petasos_write_u8(in, 2));
    CHECK(petasos_read_option(sent(), &flag) == PETASOS_ENCODING);
    OK(petasos_write_u8(in, 2));
    FAILS(petasos_reader_finish(sent()), PETASOS_ENCODING, "1 bytes are left over");
    OK(petasos_write_bytes(in, "a\0b", 3));
    FAILS(petasos_read_string(sent(), &text), PETASOS_ENCODING, "zero byte");
    OK(petasos_write_bytes(in, "\xff", 1));
    CHECK(petasos_read_string(sent(), &text) == PETASOS_ENCODING);
    OK(petasos_write_len(in, SIZE_MAX / 8 + 2));
    FAILS(petasos_read_len(sent(), &len), PETASOS_ENCODING, "a list claims");
    OK(petasos_write_len(in, 1000));
    CHECK(petasos_read_bytes(sent(), &bytes, &len) == PETASOS_ENCODING && !bytes && len == 0);
    OK(petasos_write_raw(in, memset(raw, 0, sizeof raw), 299));
    FAILS(petasos_read_raw(sent(), raw, 300), PETASOS_ENCODING, "end too early");
    OK(petasos_write_string(in, "no handle"));
    CHECK(petasos_read_handle(sent(), PETASOS_READ, &handle) == PETASOS_ENCODING && !handle);
    OK(petasos_write_u8(in, 2));
    FAILS(petasos_read_u8(sent(), NULL), PETASOS_INVALID_INPUT, "null pointer");
    done();
}

static void all_that_was_read_stays_valid_while_more_is(void) {
    enum { COUNT = 40, LONG = 300001 };
    static unsigned char data[LONG], copy[LONG];
    const char *texts[COUNT];
    const void *bytes[2], *none;
    size_t lens[3];
    char text[20];
    for (size_t i = 0; i < LONG; i++) data[i] = (unsigned char)(i % 251);
    OK(petasos_write_bytes(in, data, 5));
    OK(petasos_write_bytes(in, data, LONG));
    OK(petasos_write_bytes(in, NULL, 0));
    for (int i = 0; i < COUNT; i++) {
        snprintf(text, sizeof text, "text %d", i);
        OK(petasos_write_string(in, text));
    }
    OK(petasos_write_raw(in, data, LONG));

    petasos_reader *args = sent();
    for (int i = 0; i < 2; i++) OK(petasos_read_bytes(args, &bytes[i], &lens[i]));
    OK(petasos_read_bytes(args, &none, &lens[2]));
    for (int i = 0; i < COUNT; i++) OK(petasos_read_string(args, &texts[i]));
    OK(petasos_read_raw(args, copy, LONG));
    OK(petasos_reader_finish(args));
    CHECK(lens[0] == 5 && lens[1] == LONG && lens[2] == 0 && !memcmp(copy, data, LONG));
    for (int i = 0; i < 2; i++) CHECK(!memcmp(bytes[i], data, lens[i]));
    for (int i = 0; i < COUNT; i++) {
        snprintf(text, sizeof text, "text %d", i);
        CHECK(!strcmp(texts[i], text));
    }
    done();
}

HANDLER(free_what_is_lent) {
    const petasos_peer *caller;
    OK(petasos_call_peer(call, &caller));
    FAILS(petasos_reader_free(args), PETASOS_INVALID_INPUT, "only lent");
    FAILS(petasos_writer_free(reply), PETASOS_INVALID_INPUT, "only lent");
    FAILS(petasos_peer_free((petasos_peer *)caller), PETASOS_INVALID_INPUT, "only lent");
    return petasos_write_u64(reply, 3);
}

static void lent_objects_refuse_to_be_freed(void) {
    OK(petasos_engine_register(server, rpc, free_what_is_lent, NULL));
    OK(petasos_peer_call(peer, rpc, NULL, DEFAULT, out));
    CHECK(number_in(out) == 3);
}

int main(void) {
    RUN(failed_write_fails_the_call_until_the_writer_is_cleared, "tcp://");
    RUN(failed_read_fails_all_that_follow, "tcp://");
    RUN(malformed_values_are_errors, "tcp://");
    RUN(all_that_was_read_stays_valid_while_more_is, "tcp://");
    RUN(lent_objects_refuse_to_be_freed, "tcp://");
    return 0;
}
