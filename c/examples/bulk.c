/*
 * The server doubles numbers that lie in the client's memory: first a whole matrix, and then one column
 * of it. However many there are, they pass through the few buffers of its pool.
 */
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 1000, COLUMNS = 300, COLUMN = 7, BUFFER_SIZE = 256 << 10 };

static void check(petasos_status status) {
    if (status != PETASOS_OK) {
        fprintf(stderr, "bulk: %s\n", petasos_error_text());
        exit(1);
    }
}

/* In Rust this is an Rpc<RemoteReadWrite, ()>. It blocks, so it runs on a worker. */
static petasos_status twice(const petasos_call *call, petasos_reader *args, petasos_writer *reply,
                            void *pool) {
    const petasos_handle *theirs;
    const petasos_peer *caller;
    petasos_memory *buffer;
    void *bytes;
    uint64_t len;
    (void)reply;

    petasos_read_handle(args, PETASOS_READ_WRITE, &theirs);
    petasos_status status = petasos_reader_finish(args);
    if (status == PETASOS_OK) status = petasos_pool_get(pool, PETASOS_DEFAULT_TIMEOUT, &buffer);
    if (status != PETASOS_OK) return status;
    petasos_call_peer(call, &caller);
    petasos_handle_len(theirs, &len);
    petasos_memory_data(buffer, &bytes, NULL);

    for (uint64_t at = 0; at < len && status == PETASOS_OK; at += BUFFER_SIZE) {
        uint64_t part = len - at < BUFFER_SIZE ? len - at : BUFFER_SIZE;
        status = petasos_peer_pull(caller, theirs, at, buffer, 0, part, PETASOS_DEFAULT_TIMEOUT);
        if (status != PETASOS_OK) break;
        for (size_t i = 0; i < part / sizeof(double); i++) ((double *)bytes)[i] *= 2;
        status = petasos_peer_push(caller, buffer, 0, theirs, at, part, PETASOS_DEFAULT_TIMEOUT);
    }
    /* After a failure too: the pool gets it back only when nothing can touch it. */
    petasos_memory_free(buffer);
    return status;
}

static void have_doubled(const petasos_engine *client, const petasos_peer *server,
                         const petasos_rpc *rpc, petasos_memory *memory) {
    const petasos_handle *handle;
    petasos_writer *args;
    check(petasos_writer_new(&args));
    check(petasos_engine_expose(client, memory, PETASOS_READ_WRITE, &handle));
    petasos_write_handle(args, handle);
    petasos_status status = petasos_peer_call(server, rpc, args, PETASOS_DEFAULT_TIMEOUT, NULL);

    /* Whatever came of the call, only this makes the numbers ours again. */
    check(petasos_memory_reclaim(memory, PETASOS_DEFAULT_TIMEOUT));
    check(status);
    petasos_writer_free(args);
}

int main(void) {
    static double matrix[ROWS][COLUMNS];
    petasos_engine *server, *client;
    petasos_pool *pool;
    petasos_rpc *rpc;
    petasos_peer *peer;
    petasos_memory *all, *column;
    const char *addr;

    check(petasos_rpc_new("example.twice", &rpc));
    check(petasos_engine_new("shm://", &server));
    check(petasos_engine_pool(server, 4, BUFFER_SIZE, &pool));
    check(petasos_engine_register_blocking(server, rpc, twice, pool));
    check(petasos_engine_addr(server, &addr));
    check(petasos_engine_new(NULL, &client));
    check(petasos_engine_peer(client, addr, &peer));

    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < COLUMNS; i++) matrix[row][i] = row * COLUMNS + i;

    size_t count = ROWS;
    ptrdiff_t stride = sizeof matrix[0];
    check(petasos_memory_new(matrix, sizeof matrix, &all));
    check(petasos_memory_new_strided(&matrix[0][COLUMN], sizeof(double), 1, &count, &stride, &column));
    have_doubled(client, peer, rpc, all);
    have_doubled(client, peer, rpc, column);

    for (int row = 0; row < ROWS; row++)
        for (int i = 0; i < COLUMNS; i++)
            if (matrix[row][i] != (i == COLUMN ? 4 : 2) * (row * COLUMNS + i))
                check(petasos_fail(PETASOS_OTHER, "a number is wrong"));

    uint64_t sent;
    check(petasos_engine_counter(server, "bytes_sent", &sent));
    printf("the server doubled %llu numbers\n", (unsigned long long)(sent / sizeof(double)));

    petasos_memory_free(column);
    petasos_memory_free(all);
    petasos_peer_free(peer);
    petasos_rpc_free(rpc);
    petasos_engine_free(client);
    petasos_engine_free(server); /* before the pool, which its handlers use */
    petasos_pool_free(pool);
    return 0;
}
