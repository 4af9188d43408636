/* Mercury's addresses, dialects and layout. It needs libfabric. */
#include "check.h"

#define FABRIC "mercury+ofi+tcp://127.0.0.1"

static void addresses_convert_both_ways(void) {
    char text[PETASOS_ADDR_SIZE];
    const char *addr;
    OK(petasos_engine_addr(server, &addr));
    OK(petasos_mercury_to_text(addr, text, sizeof text));
    CHECK(!strcmp(text, addr + strlen("mercury+")));
    OK(petasos_mercury_from_text(text, text, sizeof text));
    CHECK(!strcmp(text, addr));
    FAILS(petasos_mercury_from_text("tcp", text, 4), PETASOS_TOO_LARGE, "the buffer has 4");
    FAILS(petasos_mercury_to_text("shm://a", text, 99), PETASOS_INVALID_INPUT, "no address for");
}

static void numbered_rpc_is_found_by_its_id_alone(void) {
    petasos_rpc *other;
    FAILS(petasos_rpc_set_dialect(rpc, 4, 0), PETASOS_INVALID_INPUT, "no dialect 4");
    FAILS(petasos_rpc_set_dialect(rpc, PETASOS_DIALECT_MERCURY, 42), PETASOS_INVALID_INPUT, "id 42");
    OK(petasos_rpc_new("test.other", &other));
    OK(petasos_rpc_set_dialect(other, PETASOS_DIALECT_MERCURY_ID, 42));
    OK(petasos_engine_register(server, other, increment, NULL));
    CHECK(petasos_peer_call(peer, rpc, number(in, 1), DEFAULT, out) == PETASOS_UNKNOWN_RPC);
    OK(petasos_rpc_set_dialect(rpc, PETASOS_DIALECT_MERCURY_ID, 42));
    OK(petasos_peer_call(peer, rpc, in, DEFAULT, out));
    CHECK(number_in(out) == 2);
    OK(petasos_rpc_free(other));
}

/* Replies with the first word of its arguments. */
HANDLER(first_word) {
    uint64_t word;
    petasos_read_u64(args, &word);
    return petasos_write_u64(reply, word);
}

static void string_has_the_layout_of_its_dialect_and_an_option_no_tag(void) {
    const petasos_dialect dialects[] = {PETASOS_DIALECT_MARGO, PETASOS_DIALECT_MERCURY,
                                        PETASOS_DIALECT_THALLIUM};
    for (int i = 0; i < 3; i++) {
        OK(petasos_writer_clear(in));
        if (dialects[i] != PETASOS_DIALECT_THALLIUM) OK(petasos_write_option(in, true));
        OK(petasos_write_string(in, "five!"));
        OK(petasos_rpc_set_dialect(rpc, dialects[i], 0));
        OK(petasos_engine_register(server, rpc, first_word, NULL));
        OK(petasos_peer_call(peer, rpc, in, DEFAULT, out));
        /* C's length counts the zero. */
        CHECK(number_in(out) == (dialects[i] == PETASOS_DIALECT_THALLIUM ? 5 : 6));
        OK(petasos_engine_unregister(server, rpc));
    }
}

HANDLER(second_of_two_options) {
    bool first, second;
    const char *text;
    petasos_read_option(args, &first);
    petasos_read_option(args, &second);
    petasos_read_string(args, &text);
    petasos_write_u64(reply, !first && second ? strlen(text) : 0);
    return petasos_reader_finish(args);
}

static void null_string_is_none(void) {
    OK(petasos_engine_register(server, rpc, second_of_two_options, NULL));
    OK(petasos_write_u64(in, 0));
    OK(petasos_write_string(in, "five!"));
    OK(petasos_peer_call(peer, rpc, in, DEFAULT, out));
    CHECK(number_in(out) == 5);
}

int main(void) {
    RUN(addresses_convert_both_ways, FABRIC);
    RUN(numbered_rpc_is_found_by_its_id_alone, FABRIC);
    RUN(string_has_the_layout_of_its_dialect_and_an_option_no_tag, FABRIC);
    RUN(null_string_is_none, FABRIC);
    return 0;
}
