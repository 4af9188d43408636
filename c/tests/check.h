/* What the tests share: assertions, and a server with its client. */
#define _POSIX_C_SOURCE 200809L
#include <petasos.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT PETASOS_DEFAULT_TIMEOUT

#define CHECK(condition) check((condition), #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == PETASOS_OK)
/* It fails with this status, and with a text that has this in it. */
#define FAILS(call, status, part) CHECK((call) == (status) && strstr(petasos_error_text(), part))

/* A handler need not use all that it gets. */
#define UNUSED __attribute__((unused))
#define HANDLER(name)                                                                              \
    static petasos_status name(const petasos_call *call UNUSED, petasos_reader *args UNUSED,       \
                               petasos_writer *reply UNUSED, void *data UNUSED)

static inline void check(bool holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: %s does not hold; the last error: %s\n", file, line, condition,
            petasos_error_text());
    exit(1);
}

/* Each test gets new ones. */
static petasos_engine *server UNUSED, *client UNUSED;
static petasos_peer *peer UNUSED;
static petasos_rpc *rpc UNUSED;
static petasos_writer *in UNUSED;
static petasos_reader *out UNUSED;
/* A handler says that it has begun, and is told to go on. */
static sem_t begun UNUSED, go_on UNUSED;

#define RUN(test, scheme) run(test, #test, scheme)

static inline void run(void (*test)(void), const char *name, const char *scheme) {
    const char *addr;
    CHECK(sem_init(&begun, 0, 0) == 0 && sem_init(&go_on, 0, 0) == 0);
    OK(petasos_engine_new(scheme, &server));
    OK(petasos_engine_addr(server, &addr));
    OK(petasos_engine_new(NULL, &client));
    OK(petasos_engine_peer(client, addr, &peer));
    OK(petasos_rpc_new("test.rpc", &rpc));
    OK(petasos_writer_new(&in));
    OK(petasos_reader_new(&out));
    test();
    /* The engines go first, which the other objects must bear. */
    OK(petasos_engine_free(client));
    OK(petasos_engine_free(server));
    OK(petasos_peer_free(peer));
    OK(petasos_rpc_free(rpc));
    OK(petasos_writer_free(in));
    OK(petasos_reader_free(out));
    printf("%s on %s\n", name, scheme);
    fflush(stdout);
}

static inline void await(sem_t *semaphore) {
    while (sem_wait(semaphore) != 0) {}
}

static inline uint64_t counter(const petasos_engine *engine, const char *name) {
    uint64_t value;
    OK(petasos_engine_counter(engine, name, &value));
    return value;
}

/* A deferred handler that leaves its call to the test. */
static struct {
    const petasos_call *call;
    petasos_reader *args;
    petasos_responder *responder;
} held UNUSED;

static inline void hold(const petasos_call *call, petasos_reader *args, petasos_responder *responder,
                        void *data UNUSED) {
    held.call = call;
    held.args = args;
    held.responder = responder;
    sem_post(&begun);
}

/* An Rpc<u64, u64>. */
static inline petasos_status increment(const petasos_call *call UNUSED, petasos_reader *args,
                                       petasos_writer *reply, void *data UNUSED) {
    uint64_t number;
    petasos_read_u64(args, &number);
    petasos_status status = petasos_reader_finish(args);
    return status ? status : petasos_write_u64(reply, number + 1);
}

static inline const petasos_writer *number(petasos_writer *writer, uint64_t value) {
    OK(petasos_writer_clear(writer));
    OK(petasos_write_u64(writer, value));
    return writer;
}

static inline uint64_t number_in(petasos_reader *reader) {
    uint64_t value;
    OK(petasos_read_u64(reader, &value));
    OK(petasos_reader_finish(reader));
    return value;
}
