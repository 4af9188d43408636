/* Calls, the three kinds of handler, and their errors. */
#include "check.h"

#include <pthread.h>

static void unknown_rpc_and_version_did_not_run(void) {
    FAILS(petasos_peer_call(peer, rpc, NULL, DEFAULT, out), PETASOS_UNKNOWN_RPC, "\"test.rpc\"");
    CHECK(!petasos_error_may_have_run() && !petasos_error_is_from_handler());
    OK(petasos_engine_register(server, rpc, increment, NULL));
    FAILS(petasos_engine_register(server, rpc, increment, NULL), PETASOS_ALREADY_EXISTS, "already");
    OK(petasos_rpc_set_version(rpc, 2));
    FAILS(petasos_peer_call(peer, rpc, NULL, DEFAULT, out), PETASOS_VERSION_MISMATCH, "version 2");
    OK(petasos_rpc_set_version(rpc, 1));
    OK(petasos_peer_call(peer, rpc, number(in, 1), DEFAULT, out));
    OK(petasos_engine_unregister(server, rpc));
    FAILS(petasos_peer_call(peer, rpc, in, DEFAULT, out), PETASOS_UNKNOWN_RPC, "no handler");

    /* The reply of the call before is gone. */
    uint64_t stale = 1;
    FAILS(petasos_read_u64(out, &stale), PETASOS_INVALID_INPUT, "no message");
    CHECK(stale == 0);
}

HANDLER(fail_as_told) {
    uint64_t way = number_in(args);
    return way < 100 ? petasos_fail((petasos_status)way, "as told") : (petasos_status)(way - 100);
}

static void every_status_of_a_handler_reaches_its_caller(void) {
    OK(petasos_engine_register(server, rpc, fail_as_told, NULL));
    for (petasos_status status = PETASOS_OTHER; status <= PETASOS_QUARANTINED; status++) {
        CHECK(petasos_peer_call(peer, rpc, number(in, status), DEFAULT, out) == status);
        CHECK(!strcmp(petasos_error_text(), "as told"));
        CHECK(petasos_error_may_have_run() && petasos_error_is_from_handler());
    }
    FAILS(petasos_peer_call(peer, rpc, number(in, 177), DEFAULT, out), PETASOS_OTHER, "status 77");
}

static void bare_status_does_not_take_the_text_of_an_earlier_call(void) {
    OK(petasos_engine_register(server, rpc, fail_as_told, NULL));
    FAILS(petasos_peer_call(peer, rpc, number(in, PETASOS_IO), DEFAULT, out), PETASOS_IO, "as told");
    number(in, 100 + PETASOS_IO);
    FAILS(petasos_peer_call(peer, rpc, in, DEFAULT, out), PETASOS_IO, "status 21 (Io)");
}

HANDLER(ignore_failures) {
    uint8_t way;
    petasos_read_u8(args, &way);
    if (way) petasos_write_string(reply, "\xff");
    return PETASOS_OK;
}

static void failed_read_or_write_fails_the_call_although_the_handler_ignores_it(void) {
    OK(petasos_engine_register(server, rpc, ignore_failures, NULL));
    FAILS(petasos_peer_call(peer, rpc, NULL, DEFAULT, out), PETASOS_ENCODING, "cannot read its");
    OK(petasos_write_u8(in, 1));
    FAILS(petasos_peer_call(peer, rpc, in, DEFAULT, out), PETASOS_INVALID_INPUT, "cannot write its");
}

static void library_error_is_not_taken_for_an_own_one(void) {
    OK(petasos_rpc_set_app_errors(rpc));
    OK(petasos_engine_register(server, rpc, fail_as_told, NULL));
    number(in, PETASOS_IO);
    FAILS(petasos_peer_call(peer, rpc, in, DEFAULT, out), PETASOS_ENCODING, "as told");
}

static void deferred_reply_comes_from_another_thread(void) {
    petasos_pending *pending;
    bool finished = true;
    int64_t remaining;
    size_t index;
    OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    OK(petasos_peer_call_start(peer, rpc, number(in, 5), 600000, &pending));
    await(&begun);
    OK(petasos_pending_is_finished(pending, &finished));
    CHECK(!finished);
    petasos_pending *both[] = {NULL, pending};
    FAILS(petasos_pending_wait_any(client, both, 2, 0, &index), PETASOS_TIMED_OUT, "0 ms");
    FAILS(petasos_pending_wait_any(client, both, 2, 5, &index), PETASOS_TIMED_OUT, "5 ms");
    CHECK(index == 2);

    OK(petasos_call_check(held.call));
    OK(petasos_call_remaining(held.call, &remaining));
    CHECK(remaining > 300000 && remaining < 601000);
    OK(petasos_responder_send(held.responder, PETASOS_OK, number(in, 2 * number_in(held.args))));
    OK(petasos_pending_wait_any(client, both, 2, DEFAULT, &index));
    OK(petasos_pending_is_finished(pending, &finished));
    CHECK(index == 1 && finished);
    OK(petasos_pending_wait(pending, out));
    CHECK(number_in(out) == 10);

    OK(petasos_peer_call_start(peer, rpc, NULL, DEFAULT, &pending));
    await(&begun);
    OK(petasos_responder_send(held.responder, petasos_fail(PETASOS_IO, "later"), NULL));
    FAILS(petasos_pending_wait(pending, out), PETASOS_IO, "later");
}

static void cancelling_tells_the_handler(void) {
    petasos_pending *pending;
    OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    OK(petasos_peer_call_start(peer, rpc, NULL, DEFAULT, &pending));
    await(&begun);
    OK(petasos_pending_cancel(pending));
    OK(petasos_peer_ping(peer, DEFAULT)); /* It follows the cancellation on the link. */
    CHECK(petasos_call_check(held.call) == PETASOS_CANCELLED);

    /* What goes through the call's peer is cancelled with it; what goes through a copy is not. */
    const petasos_peer *caller;
    petasos_peer *copy;
    OK(petasos_call_peer(held.call, &caller));
    OK(petasos_peer_clone(caller, &copy));
    CHECK(petasos_peer_ping(caller, DEFAULT) == PETASOS_CANCELLED);
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    OK(petasos_peer_ping(copy, DEFAULT));
    OK(petasos_peer_free(copy));
}

static void expired_call_times_out(void) {
    OK(petasos_engine_register(server, rpc, increment, NULL));
    FAILS(petasos_peer_call(peer, rpc, number(in, 1), 0, out), PETASOS_TIMED_OUT, "test.rpc");
}

HANDLER(call_back) {
    const petasos_peer *caller;
    petasos_reader *answer;
    OK(petasos_call_peer(call, &caller));
    OK(petasos_reader_new(&answer));
    petasos_status status =
        petasos_peer_call(caller, rpc, number(reply, number_in(args)), DEFAULT, answer);
    if (status == PETASOS_OK) number(reply, 10 * number_in(answer));
    OK(petasos_reader_free(answer));
    return status;
}

static void only_a_blocking_handler_may_wait_for_its_caller(void) {
    OK(petasos_engine_register(client, rpc, increment, NULL));
    OK(petasos_engine_register(server, rpc, call_back, NULL));
    FAILS(petasos_peer_call(peer, rpc, number(in, 3), DEFAULT, out), PETASOS_WRONG_CONTEXT, "block");
    OK(petasos_engine_unregister(server, rpc));
    OK(petasos_engine_register_blocking(server, rpc, call_back, NULL));
    OK(petasos_peer_call(peer, rpc, in, DEFAULT, out));
    CHECK(number_in(out) == 40);
}

static void one_way_calls_arrive(void) {
    petasos_pending *pending;
    OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    for (uint64_t way = 0; way < 3; way++) {
        number(in, way);
        OK(way ? petasos_peer_notify_start(peer, rpc, in, DEFAULT, &pending)
               : petasos_peer_notify(peer, rpc, in, DEFAULT));
        if (way) OK(way == 1 ? petasos_pending_wait(pending, NULL) : petasos_pending_cancel(pending));
        await(&begun);
        CHECK(number_in(held.args) == way);
        OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    }
}

static void limit_of_an_rpc_holds_its_next_call_back(void) {
    petasos_pending *first, *second;
    OK(petasos_rpc_set_max_calls(rpc, 1));
    OK(petasos_engine_register_deferred(server, rpc, hold, NULL));
    OK(petasos_peer_call_start(peer, rpc, NULL, DEFAULT, &first));
    OK(petasos_peer_call_start(peer, rpc, NULL, DEFAULT, &second));
    await(&begun);
    OK(petasos_peer_ping(peer, DEFAULT));
    CHECK(sem_trywait(&begun) != 0);
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    await(&begun);
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    OK(petasos_pending_wait(first, NULL));
    OK(petasos_pending_wait(second, NULL));
}

static void *count_up(void *start) {
    petasos_writer *args;
    petasos_reader *reply;
    OK(petasos_writer_new(&args));
    OK(petasos_reader_new(&reply));
    CHECK(!strcmp(petasos_error_text(), ""));
    for (int i = 0; i < 50; i++) {
        OK(petasos_peer_call(peer, rpc, number(args, *(uint64_t *)start), DEFAULT, reply));
        *(uint64_t *)start = number_in(reply);
    }
    petasos_fail(PETASOS_OTHER, "another thread's");
    OK(petasos_writer_free(args));
    OK(petasos_reader_free(reply));
    return NULL;
}

static void threads_share_a_peer_and_not_their_errors(void) {
    pthread_t threads[4];
    uint64_t counts[4] = {0, 1000, 2000, 3000};
    OK(petasos_engine_register_blocking(server, rpc, increment, NULL));
    petasos_fail(PETASOS_OTHER, "this thread's");
    for (int i = 0; i < 4; i++) CHECK(!pthread_create(&threads[i], NULL, count_up, &counts[i]));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL) && counts[i] == 1000u * i + 50);
    CHECK(!strcmp(petasos_error_text(), "this thread's"));
}

int main(void) {
    RUN(unknown_rpc_and_version_did_not_run, "tcp://");
    RUN(every_status_of_a_handler_reaches_its_caller, "tcp://");
    RUN(bare_status_does_not_take_the_text_of_an_earlier_call, "tcp://");
    RUN(failed_read_or_write_fails_the_call_although_the_handler_ignores_it, "tcp://");
    RUN(library_error_is_not_taken_for_an_own_one, "tcp://");
    RUN(deferred_reply_comes_from_another_thread, "shm://");
    RUN(cancelling_tells_the_handler, "tcp://");
    RUN(expired_call_times_out, "tcp://");
    RUN(only_a_blocking_handler_may_wait_for_its_caller, "shm://");
    RUN(one_way_calls_arrive, "tcp://");
    RUN(limit_of_an_rpc_holds_its_next_call_back, "tcp://");
    RUN(threads_share_a_peer_and_not_their_errors, "shm://");
    return 0;
}
