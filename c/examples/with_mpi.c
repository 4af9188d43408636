/*
 * Petasos beside MPI: rank 0 serves, and MPI tells the others where. The server pulls each rank's
 * numbers and adds them up while all ranks, its own too, do the same by MPI_Allreduce.
 */
#include <mpi.h>
#include <petasos.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 100000 };

static void check(petasos_status status) {
    if (status != PETASOS_OK) {
        fprintf(stderr, "with_mpi: %s\n", petasos_error_text());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* In Rust this is an Rpc<RemoteRead, i64>. It makes no MPI call, since it runs on a worker. */
static petasos_status sum(const petasos_call *call, petasos_reader *args, petasos_writer *reply,
                          void *pool) {
    const petasos_handle *theirs;
    const petasos_peer *caller;
    petasos_memory *buffer;
    void *bytes;
    size_t len;
    int64_t total = 0;

    petasos_read_handle(args, PETASOS_READ, &theirs);
    petasos_status status = petasos_reader_finish(args);
    if (status == PETASOS_OK) status = petasos_pool_get(pool, PETASOS_DEFAULT_TIMEOUT, &buffer);
    if (status != PETASOS_OK) return status;
    petasos_call_peer(call, &caller);
    petasos_memory_data(buffer, &bytes, &len);
    status = petasos_peer_pull(caller, theirs, 0, buffer, 0, len, PETASOS_DEFAULT_TIMEOUT);
    for (int i = 0; i < COUNT && status == PETASOS_OK; i++) total += ((int64_t *)bytes)[i];
    petasos_memory_free(buffer);
    return status == PETASOS_OK ? petasos_write_i64(reply, total) : status;
}

int main(int argc, char **argv) {
    static int64_t numbers[COUNT];
    char addr[PETASOS_ADDR_SIZE] = "";
    petasos_engine *engine;
    petasos_pool *pool = NULL;
    petasos_rpc *rpc;
    int rank, ranks, provided;

    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    /* On several nodes, listen at "tcp://0.0.0.0:0" or on the fabric. */
    check(petasos_rpc_new("example.sum", &rpc));
    check(petasos_engine_new(rank == 0 ? "shm://" : NULL, &engine));
    if (rank == 0) {
        const char *own;
        check(petasos_engine_pool(engine, 2, sizeof numbers, &pool));
        check(petasos_engine_register_blocking(engine, rpc, sum, pool));
        check(petasos_engine_addr(engine, &own));
        snprintf(addr, sizeof addr, "%s", own);
    }
    MPI_Bcast(addr, sizeof addr, MPI_CHAR, 0, MPI_COMM_WORLD);

    petasos_peer *server;
    petasos_memory *memory;
    const petasos_handle *handle;
    petasos_writer *args;
    petasos_reader *reply;
    petasos_pending *summing;
    for (int i = 0; i < COUNT; i++) numbers[i] = (int64_t)rank * COUNT + i;
    check(petasos_engine_peer(engine, addr, &server));
    check(petasos_writer_new(&args));
    check(petasos_reader_new(&reply));
    check(petasos_memory_new(numbers, sizeof numbers, &memory));
    check(petasos_engine_expose(engine, memory, PETASOS_READ, &handle));
    petasos_write_handle(args, handle);
    check(petasos_peer_call_start(server, rpc, args, PETASOS_DEFAULT_TIMEOUT, &summing));

    /* The engines' background threads work meanwhile. What is exposed for reading may be read. */
    int64_t own = 0, by_mpi, served, by_petasos;
    for (int i = 0; i < COUNT; i++) own += numbers[i];
    MPI_Allreduce(&own, &by_mpi, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);

    check(petasos_pending_wait(summing, reply));
    check(petasos_read_i64(reply, &served));
    check(petasos_memory_free(memory));
    /* This also keeps the server until every rank has its reply. */
    MPI_Allreduce(&served, &by_petasos, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    if (served != own || by_petasos != by_mpi) check(petasos_fail(PETASOS_OTHER, "the sums differ"));
    if (rank == 0) printf("%d ranks agree on %lld\n", ranks, (long long)by_mpi);

    petasos_reader_free(reply);
    petasos_writer_free(args);
    petasos_peer_free(server);
    petasos_rpc_free(rpc);
    petasos_engine_free(engine);
    petasos_pool_free(pool);
    MPI_Finalize();
    return 0;
}
