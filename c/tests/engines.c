/* Settings, address files, statistics, progress, and the end of an engine. It writes files where it runs. */
#include "check.h"

#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static petasos_engine *built(const char *listen, const char *settings, bool background) {
    petasos_builder *builder;
    petasos_engine *engine;
    OK(petasos_builder_new(&builder));
    if (listen) OK(petasos_builder_listen(builder, listen));
    OK(petasos_builder_configure(builder, settings));
    OK(petasos_builder_background(builder, background));
    OK(petasos_builder_build(builder, NULL, NULL, &engine));
    OK(petasos_builder_free(builder));
    return engine;
}

static void settings_add_up_and_bad_ones_change_nothing(void) {
    petasos_builder *builder;
    petasos_engine *engine = server;
    FAILS(petasos_engine_new("pigeon://", &engine), PETASOS_INVALID_INPUT, "pigeon");
    CHECK(engine == NULL);
    OK(petasos_builder_new(&builder));
    FAILS(petasos_builder_listen(builder, "tcp://a b"), PETASOS_INVALID_INPUT, "a b");
    FAILS(petasos_builder_configure(builder, "wrokers = 2"), PETASOS_INVALID_INPUT, "wrokers");
    FAILS(petasos_builder_configure(builder, "limits.timeout = 5s"), PETASOS_INVALID_INPUT, "line 1");
    OK(petasos_builder_configure(builder, "limits.max_calls = 0"));
    OK(petasos_builder_configure(builder, "\xef\xbb\xbf[limits]\r\ntimeout = '5s'\r\n"));
    FAILS(petasos_builder_build(builder, NULL, NULL, &engine), PETASOS_INVALID_INPUT, "max_calls");
    OK(petasos_builder_configure(builder, "limits.max_calls = 1"));
    OK(petasos_builder_build(builder, NULL, NULL, &engine));
    OK(petasos_builder_free(builder));

    petasos_peer *self;
    petasos_pending *pending;
    int64_t remaining;
    OK(petasos_engine_register_deferred(engine, rpc, hold, NULL));
    OK(petasos_engine_local_peer(engine, &self));
    OK(petasos_peer_call_start(self, rpc, NULL, DEFAULT, &pending));
    await(&begun);
    OK(petasos_call_remaining(held.call, &remaining));
    CHECK(remaining < 6000);

    /* These three outlive their engine. */
    OK(petasos_engine_free(engine));
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    CHECK(petasos_pending_wait(pending, NULL) == PETASOS_SHUT_DOWN);
    CHECK(petasos_peer_ping(self, DEFAULT) == PETASOS_SHUT_DOWN);
    OK(petasos_peer_free(self));
}

static petasos_status prepare(const petasos_engine *engine, void *fails) {
    CHECK(petasos_engine_free((petasos_engine *)engine) == PETASOS_WRONG_CONTEXT);
    OK(petasos_engine_register_blocking(engine, rpc, increment, NULL));
    return fails ? petasos_fail(PETASOS_IO, "not today") : petasos_addr_file_write("addr", engine);
}

static void retrying_peer_finds_a_server_that_starts_later(void) {
    petasos_builder *builder;
    petasos_engine *late;
    petasos_peer *located, *patient;
    petasos_pending *pending;
    OK(petasos_engine_peer_from_file(client, "addr", &located));
    OK(petasos_peer_retrying(located, &patient));
    OK(petasos_peer_call_start(patient, rpc, number(in, 1), DEFAULT, &pending));
    OK(petasos_builder_new(&builder));
    OK(petasos_builder_listen(builder, "tcp://"));
    FAILS(petasos_builder_build(builder, prepare, builder, &late), PETASOS_IO, "not today");
    OK(petasos_builder_build(builder, prepare, NULL, &late));
    OK(petasos_pending_wait(pending, out));
    CHECK(number_in(out) == 2 && unlink("addr") == 0);
    OK(petasos_builder_free(builder));
    OK(petasos_peer_free(patient));
    OK(petasos_peer_free(located));
    OK(petasos_engine_free(late));
}

static void idempotent_call_is_repeated_after_its_server_has_gone(void) {
    petasos_engine *first = built("tcp://", "", true);
    petasos_peer *located, *patient;
    petasos_pending *pending;
    OK(petasos_rpc_set_idempotent(rpc));
    OK(petasos_engine_register_deferred(first, rpc, hold, NULL));
    OK(petasos_engine_register(server, rpc, increment, NULL));
    OK(petasos_addr_file_write("addr", first));
    OK(petasos_engine_peer_from_file(client, "addr", &located));
    OK(petasos_peer_retrying(located, &patient));
    OK(petasos_peer_call_start(patient, rpc, number(in, 1), DEFAULT, &pending));
    await(&begun);
    OK(petasos_addr_file_write("addr", server));
    OK(petasos_engine_free(first));
    OK(petasos_responder_send(held.responder, PETASOS_OK, NULL));
    OK(petasos_pending_wait(pending, out));
    CHECK(number_in(out) == 2 && unlink("addr") == 0);
    OK(petasos_peer_free(patient));
    OK(petasos_peer_free(located));
}

static void short_buffer_is_an_error_and_is_not_overrun(void) {
    const char *addr;
    char text[4096];
    size_t needed;
    OK(petasos_engine_addr(server, &addr));
    size_t len = strlen(addr);
    FAILS(petasos_addr_file_read("addr", 0, text, sizeof text), PETASOS_TIMED_OUT, "does not exist");
    FAILS(petasos_addr_file_write("addr", client), PETASOS_INVALID_INPUT, "does not listen");
    OK(petasos_addr_file_write("addr", server));
    memset(text, 'x', sizeof text);
    FAILS(petasos_addr_file_read("addr", 0, text, len), PETASOS_TOO_LARGE, "the buffer has");
    CHECK(text[0] == '\0' && text[len] == 'x');
    OK(petasos_addr_file_read("addr", 0, text, len + 1));
    CHECK(!strcmp(text, addr) && text[len + 1] == 'x' && unlink("addr") == 0);

    OK(petasos_engine_register(server, rpc, increment, NULL));
    OK(petasos_peer_call(peer, rpc, number(in, 1), DEFAULT, NULL));
    FAILS(petasos_engine_stats(server, NULL, 0, &needed), PETASOS_TOO_LARGE, "the buffer has 0");
    CHECK(needed > 100);
    FAILS(petasos_engine_stats(server, NULL, 1, NULL), PETASOS_INVALID_INPUT, "null pointer");
    OK(petasos_engine_stats(server, text, sizeof text, &needed));
    CHECK(needed == strlen(text) + 1 && strstr(text, "\"name\":\"test.rpc\""));
    CHECK(counter(client, "calls_started") == 1);
    uint64_t value;
    FAILS(petasos_engine_counter(client, "calls", &value), PETASOS_INVALID_INPUT, "calls_started");
}

HANDLER(increment_on_this_thread) {
    CHECK(pthread_equal(pthread_self(), *(pthread_t *)data));
    return increment(call, args, reply, NULL);
}

static void event_loop_drives_engines_that_have_no_thread(void) {
    petasos_engine *engines[] = {built("tcp://", "", false), built(NULL, "", false)};
    struct pollfd watched[2] = {{-1, POLLIN, 0}, {-1, POLLIN, 0}};
    pthread_t self = pthread_self();
    petasos_peer *manual;
    petasos_pending *pending;
    const char *addr;
    bool finished = false, moved;
    for (int i = 0; i < 2; i++) OK(petasos_engine_descriptor(engines[i], &watched[i].fd));
    OK(petasos_engine_register(engines[0], rpc, increment_on_this_thread, &self));
    OK(petasos_engine_addr(engines[0], &addr));
    OK(petasos_engine_peer(engines[1], addr, &manual));
    OK(petasos_peer_call_start(manual, rpc, number(in, 41), DEFAULT, &pending));
    OK(petasos_engine_flush(engines[1]));
    while (!finished) {
        CHECK(poll(watched, 2, -1) > 0);
        for (int i = 0; i < 2; i++)
            for (moved = watched[i].revents; moved;) OK(petasos_engine_progress(engines[i], 0, &moved));
        OK(petasos_pending_is_finished(pending, &finished));
    }
    OK(petasos_pending_wait(pending, out));
    CHECK(number_in(out) == 42);
    OK(petasos_peer_free(manual));
    for (int i = 0; i < 2; i++) CHECK(!petasos_engine_free(engines[i]) && !close(watched[i].fd));
}

HANDLER(try_to_free) {
    FAILS(petasos_engine_free(server), PETASOS_WRONG_CONTEXT, "petasos_engine_shutdown");
    return data ? petasos_engine_shutdown(server, 60000) : PETASOS_OK;
}

static void handler_may_shut_its_engine_down_but_not_free_it(void) {
    OK(petasos_engine_register(server, rpc, try_to_free, NULL));
    OK(petasos_peer_call(peer, rpc, NULL, DEFAULT, NULL));
    CHECK(petasos_engine_closed(server, 1) == PETASOS_TIMED_OUT);
    OK(petasos_engine_unregister(server, rpc));
    OK(petasos_engine_register_blocking(server, rpc, try_to_free, rpc));
    OK(petasos_peer_call(peer, rpc, NULL, DEFAULT, NULL));
    OK(petasos_engine_closed(server, DEFAULT));
}

static petasos_engine *lingering;

/* It outlasts its engine's patience by far. */
HANDLER(linger) {
    sem_post(&begun);
    OK(petasos_engine_closed(lingering, DEFAULT));
    poll(NULL, 0, 300);
    CHECK(counter(lingering, "links") == 0);
    *(bool *)data = true;
    return PETASOS_OK;
}

static void freeing_an_engine_waits_for_its_handlers(void) {
    petasos_peer *self;
    bool returned = false;
    lingering = built(NULL, "limits.linger = '1ms'", true);
    OK(petasos_engine_register_blocking(lingering, rpc, linger, &returned));
    OK(petasos_engine_local_peer(lingering, &self));
    OK(petasos_peer_notify(self, rpc, NULL, DEFAULT));
    await(&begun);
    OK(petasos_engine_free(lingering));
    CHECK(returned);
    OK(petasos_peer_free(self));
}

HANDLER(wait_for_word) {
    sem_post(&begun);
    await(&go_on);
    return PETASOS_OK;
}

static void forked_child_frees_an_engine_whose_handler_runs_in_its_parent(void) {
    petasos_pending *pending;
    int status;
    OK(petasos_engine_register_blocking(server, rpc, wait_for_word, NULL));
    OK(petasos_peer_call_start(peer, rpc, NULL, DEFAULT, &pending));
    await(&begun);
    pid_t child = fork();
    if (child == 0) {
        CHECK(petasos_peer_ping(peer, DEFAULT) == PETASOS_WRONG_CONTEXT);
        OK(petasos_pending_cancel(pending));
        OK(petasos_engine_free(server));
        OK(petasos_engine_free(client));
        /* What the parent's threads held is no leak of this process's. */
        execlp("true", "true", (char *)NULL);
        _exit(1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    sem_post(&go_on);
    OK(petasos_pending_wait(pending, NULL));
}

int main(void) {
    RUN(settings_add_up_and_bad_ones_change_nothing, "tcp://");
    RUN(retrying_peer_finds_a_server_that_starts_later, "tcp://");
    RUN(idempotent_call_is_repeated_after_its_server_has_gone, "tcp://");
    RUN(short_buffer_is_an_error_and_is_not_overrun, "tcp://");
    RUN(event_loop_drives_engines_that_have_no_thread, "tcp://");
    RUN(handler_may_shut_its_engine_down_but_not_free_it, "tcp://");
    RUN(freeing_an_engine_waits_for_its_handlers, "tcp://");
    RUN(forked_child_frees_an_engine_whose_handler_runs_in_its_parent, "tcp://");
    return 0;
}
