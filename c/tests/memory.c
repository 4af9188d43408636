/* Exposing, pulls, pushes and pools, and when memory is the program's again. src/tests.rs has quarantine. */
#include "check.h"

enum { LEN = 200000 };

static petasos_memory *described(void *bytes, size_t len) {
    petasos_memory *memory;
    OK(petasos_memory_new(bytes, len, &memory));
    return memory;
}

static const petasos_handle *exposed(petasos_engine *owner, petasos_memory *memory,
                                     petasos_access access) {
    const petasos_handle *handle;
    OK(petasos_engine_expose(owner, memory, access, &handle));
    return handle;
}

static unsigned char *filled(int byte) {
    unsigned char *bytes = malloc(LEN);
    CHECK(bytes != NULL);
    return memset(bytes, byte, LEN);
}

static bool is_all(const unsigned char *bytes, int byte) {
    return bytes[0] == byte && !memcmp(bytes, bytes + 1, LEN - 1);
}

static void offsets_and_slices_pick_their_bytes(void) {
    char theirs[] = "0123456789", ours[] = "..........";
    petasos_memory *remote = described(theirs, 10), *local = described(ours, 10);
    const petasos_handle *all = exposed(server, remote, PETASOS_READ_WRITE);
    petasos_handle *part;
    petasos_pending *pending;
    uint64_t len;
    OK(petasos_handle_slice(all, 4, 5, &part));
    CHECK(petasos_handle_len(part, &len) == PETASOS_OK && len == 5);
    OK(petasos_peer_pull(peer, part, 1, local, 2, 3, DEFAULT));
    OK(petasos_peer_pull_start(peer, all, 0, local, 9, 1, DEFAULT, &pending));
    OK(petasos_pending_wait(pending, NULL));
    OK(petasos_peer_pull(peer, all, 10, local, 10, 0, DEFAULT));
    CHECK(!strcmp(ours, "..567....0"));
    OK(petasos_peer_push(peer, local, 1, all, 0, 3, DEFAULT));
    OK(petasos_peer_push_start(peer, local, 8, part, 3, 2, DEFAULT, &pending));
    OK(petasos_pending_wait(pending, NULL));

    CHECK(petasos_peer_pull(peer, part, 3, local, 0, 3, DEFAULT) == PETASOS_OUT_OF_RANGE);
    OK(petasos_memory_reclaim(local, DEFAULT));
    CHECK(petasos_peer_pull(peer, all, 0, local, 1, 10, DEFAULT) == PETASOS_OUT_OF_RANGE);
    OK(petasos_memory_reclaim(local, DEFAULT));
    CHECK(petasos_peer_pull(peer, all, 0, local, UINT64_MAX, 2, DEFAULT) == PETASOS_OUT_OF_RANGE);
    OK(petasos_memory_reclaim(local, DEFAULT));
    CHECK(petasos_peer_push(peer, local, 0, all, UINT64_MAX, 2, DEFAULT) == PETASOS_OUT_OF_RANGE);

    OK(petasos_memory_reclaim(remote, 0));
    CHECK(!strcmp(theirs, ".563456.09") && !strcmp(ours, "..567....0"));
    CHECK(petasos_peer_pull(peer, part, 0, local, 0, 1, DEFAULT) == PETASOS_REVOKED);
    OK(petasos_handle_free(part));
    OK(petasos_memory_free(local));
    OK(petasos_memory_free(remote));
}

static void strides_may_differ_at_the_two_ends_and_be_negative(void) {
    int16_t theirs[3][4] = {{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}}, ours[8] = {0};
    const int16_t expected[8] = {0, 10, 0, 9, 0, 6, 0, 5};
    size_t counts[] = {2, 2}, count = 4;
    ptrdiff_t strides[] = {8, 2}, backwards = -4, nowhere = 0, far = PTRDIFF_MAX;
    petasos_memory *block, *reversed, *bad;
    const petasos_handle *handle;
    OK(petasos_memory_new_strided(&theirs[1][1], 2, 2, counts, strides, &block));
    OK(petasos_memory_new_strided(&ours[7], 2, 1, &count, &backwards, &reversed));
    OK(petasos_peer_pull(peer, exposed(server, block, PETASOS_READ), 0, reversed, 0, 8, DEFAULT));
    CHECK(!memcmp(ours, expected, sizeof ours));

    OK(petasos_memory_new_strided(ours, 2, 1, &count, &nowhere, &bad));
    FAILS(petasos_engine_expose(client, bad, PETASOS_WRITE, &handle), PETASOS_INVALID_INPUT, "overlap");
    OK(petasos_memory_free(bad));
    OK(petasos_memory_new_strided(ours, 2, 1, &count, &far, &bad));
    FAILS(petasos_engine_expose(client, bad, PETASOS_READ, &handle), PETASOS_OUT_OF_RANGE, "larger");
    OK(petasos_memory_free(bad));
    FAILS(petasos_memory_new_strided(ours, 2, 1, NULL, &far, &bad), PETASOS_INVALID_INPUT, "counts");
    FAILS(petasos_memory_new_strided(NULL, 2, 0, NULL, NULL, &bad), PETASOS_INVALID_INPUT, "first");
    FAILS(petasos_memory_new(NULL, 1, &bad), PETASOS_INVALID_INPUT, "null pointer");
    OK(petasos_memory_free(reversed));
    OK(petasos_memory_free(block));
}

static void memory_has_one_use_at_a_time_and_a_handle_one_access(void) {
    char theirs[8] = "theirs", ours[8] = "";
    petasos_memory *remote = described(theirs, 8), *local = described(ours, 8);
    const petasos_handle *handle;
    petasos_pending *pending;
    FAILS(petasos_engine_expose(server, remote, 4, &handle), PETASOS_INVALID_INPUT, "4 is not");
    const petasos_handle *from = exposed(server, remote, PETASOS_READ);
    FAILS(petasos_engine_expose(server, remote, PETASOS_WRITE, &handle), PETASOS_INVALID_INPUT, "in use");
    FAILS(petasos_peer_push(peer, local, 0, from, 0, 8, DEFAULT), PETASOS_PERMISSION_DENIED, "reading");

    OK(petasos_peer_pull_start(peer, from, 0, local, 0, 8, DEFAULT, &pending));
    FAILS(petasos_peer_pull(peer, from, 0, local, 0, 8, DEFAULT), PETASOS_INVALID_INPUT, "in use");
    FAILS(petasos_memory_reclaim(local, DEFAULT), PETASOS_INVALID_INPUT, "a transfer has");
    OK(petasos_pending_wait(pending, NULL));
    CHECK(!strcmp(ours, "theirs"));
    OK(petasos_memory_free(local));
    OK(petasos_memory_free(remote));
}

static void late_push_does_not_touch_reclaimed_memory(void) {
    unsigned char *ours = filled(1), *theirs = filled(2);
    petasos_memory *sink = described(ours, LEN), *source = described(theirs, LEN);
    const petasos_handle *into;
    const petasos_peer *caller;
    petasos_peer *late;
    petasos_pending *pending;
    OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    OK(petasos_write_handle(in, exposed(client, sink, PETASOS_WRITE)));
    OK(petasos_peer_call_start(peer, rpc, in, DEFAULT, &pending));
    await(&begun);
    OK(petasos_pending_cancel(pending));
    OK(petasos_memory_reclaim(sink, DEFAULT));

    OK(petasos_read_handle(held.args, PETASOS_WRITE, &into));
    OK(petasos_call_peer(held.call, &caller));
    OK(petasos_peer_clone(caller, &late));
    CHECK(petasos_peer_push(late, source, 0, into, 0, LEN, DEFAULT) == PETASOS_REVOKED);
    CHECK(is_all(ours, 1));
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    OK(petasos_peer_free(late));
    OK(petasos_memory_free(source));
    OK(petasos_memory_free(sink));
    free(ours);
    free(theirs);
}

static void cancelled_and_expired_pulls_give_their_memory_back(void) {
    unsigned char *theirs = filled(2);
    petasos_memory *remote = described(theirs, LEN);
    const petasos_handle *from = exposed(server, remote, PETASOS_READ);
    OK(petasos_peer_ping(peer, DEFAULT));
    for (int expires = 0; expires < 2; expires++) {
        unsigned char *ours = filled(1);
        petasos_memory *local = described(ours, LEN);
        petasos_pending *pending;
        OK(petasos_peer_pull_start(peer, from, 0, local, 0, LEN, expires ? 0 : DEFAULT, &pending));
        if (expires) CHECK(petasos_pending_wait(pending, NULL) == PETASOS_TIMED_OUT);
        else OK(petasos_pending_cancel(pending));
        OK(petasos_memory_reclaim(local, DEFAULT));
        memset(ours, 3, LEN);
        OK(petasos_peer_ping(peer, DEFAULT));
        CHECK(is_all(ours, 3) && counter(client, "regions") == 0);
        OK(petasos_memory_free(local));
        free(ours);
    }

    /* An exposure can be reclaimed after its engine has gone. */
    OK(petasos_engine_free(server));
    server = NULL;
    OK(petasos_memory_reclaim(remote, DEFAULT));
    OK(petasos_memory_free(remote));
    free(theirs);
}

HANDLER(pull_what_came_along) {
    const petasos_handle *from;
    const petasos_peer *caller;
    petasos_memory *buffer;
    petasos_pending *pending;
    void *bytes;
    bool finished;
    OK(petasos_read_handle(args, PETASOS_READ, &from));
    OK(petasos_call_peer(call, &caller));
    OK(petasos_pool_try_get(data, &buffer));
    OK(petasos_peer_pull_start(caller, from, 0, buffer, 0, 6, DEFAULT, &pending));
    OK(petasos_pending_is_finished(pending, &finished));
    CHECK(finished);
    OK(petasos_pending_wait(pending, NULL));
    OK(petasos_memory_data(buffer, &bytes, NULL));
    OK(petasos_write_string(reply, bytes));
    return petasos_memory_free(buffer);
}

static void small_memory_comes_with_its_call(void) {
    char ours[] = "small";
    const char *text;
    petasos_pool *pool;
    petasos_memory *memory = described(ours, sizeof ours);
    OK(petasos_engine_pool(server, 1, 64, &pool));
    OK(petasos_engine_register(server, rpc, pull_what_came_along, pool));
    OK(petasos_write_handle(in, exposed(client, memory, PETASOS_READ)));
    OK(petasos_peer_call(peer, rpc, in, DEFAULT, out));
    CHECK(petasos_read_string(out, &text) == PETASOS_OK && !strcmp(text, "small"));
    OK(petasos_memory_free(memory));
    OK(petasos_pool_free(pool));
}

static void pool_gets_a_buffer_back_once_nothing_uses_it(void) {
    unsigned char *theirs = filled(2);
    petasos_memory *remote = described(theirs, LEN), *buffer, *other;
    const petasos_handle *from = exposed(server, remote, PETASOS_READ);
    petasos_pool *pool;
    petasos_pending *pending;
    void *bytes;
    size_t len;
    CHECK(petasos_engine_pool(client, 0, LEN, &pool) == PETASOS_INVALID_INPUT);
    OK(petasos_engine_pool(client, 1, LEN, &pool));
    OK(petasos_pool_get(pool, DEFAULT, &buffer));
    FAILS(petasos_pool_get(pool, 1, &other), PETASOS_TIMED_OUT, "no buffer");
    OK(petasos_peer_pull_start(peer, from, 0, buffer, 0, LEN, DEFAULT, &pending));
    OK(petasos_memory_free(buffer));
    FAILS(petasos_pool_try_get(pool, &other), PETASOS_EXHAUSTED, "no buffer");
    OK(petasos_pending_wait(pending, NULL));

    OK(petasos_pool_try_get(pool, &buffer));
    OK(petasos_pool_free(pool));
    OK(petasos_memory_data(buffer, &bytes, &len));
    CHECK(len == LEN && is_all(bytes, 2));
    OK(petasos_memory_free(buffer));
    OK(petasos_memory_free(remote));
    free(theirs);
}

int main(void) {
    const char *schemes[] = {"tcp://", "shm://"};
    for (int i = 0; i < 2; i++) {
        RUN(offsets_and_slices_pick_their_bytes, schemes[i]);
        RUN(strides_may_differ_at_the_two_ends_and_be_negative, schemes[i]);
        RUN(memory_has_one_use_at_a_time_and_a_handle_one_access, schemes[i]);
        RUN(late_push_does_not_touch_reclaimed_memory, schemes[i]);
        RUN(cancelled_and_expired_pulls_give_their_memory_back, schemes[i]);
        RUN(small_memory_comes_with_its_call, schemes[i]);
        RUN(pool_gets_a_buffer_back_once_nothing_uses_it, schemes[i]);
    }
    return 0;
}
