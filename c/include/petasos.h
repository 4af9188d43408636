/*
 * Petasos: RPC and bulk transfer for HPC data services. cbindgen generates this file.
 *
 * Errors. A function returns PETASOS_OK or another status, and petasos_error_text() then explains.
 * A null pointer is an error, unless the function says what it means. On failure an object that was
 * to be made is set to NULL, and a value that was to be read to zero.
 *
 * Ownership. An object that comes through a `T **` is yours: give it to its _free function, which
 * accepts NULL. What comes through a `const T **`, or as an argument of a handler, is lent, and the
 * function says for how long. Objects may be freed in any order, and may outlive their engine.
 * Petasos keeps no pointer that you pass, except to the bytes of a petasos_memory and to the `data`
 * of a handler. Text is UTF-8, and ends with a zero byte.
 *
 * Threads. Any number of threads may use an object at once through `const` pointers. A function that
 * takes it without `const` needs it to itself, on any thread. Nothing here may be called from a
 * signal handler. After fork(), the child may free what it inherited, and make engines of its own.
 *
 * Blocking. A function that blocks drives its engine meanwhile, so it may run handlers. In a handler
 * that must not block, it fails with PETASOS_WRONG_CONTEXT.
 *
 * Timeouts are in milliseconds. A negative one, such as PETASOS_DEFAULT_TIMEOUT, means the setting
 * limits.timeout, unless the function says otherwise. What a handler starts also ends with the
 * deadline or the cancellation of its call, and has no other timeout by default.
 */

#ifndef PETASOS_H
#define PETASOS_H


#define PETASOS_MAJOR 0
#define PETASOS_MINOR 1
#define PETASOS_PATCH 0


#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * A buffer of this size holds any address.
 */
#define PETASOS_ADDR_SIZE 2049

/**
 * The timeout that a function has unless it is given one.
 */
#define PETASOS_DEFAULT_TIMEOUT -1

/**
 * The addresses and settings of an engine that is to be built.
 */
typedef struct petasos_builder petasos_builder;

/**
 * The call that a handler is serving.
 */
typedef struct petasos_call petasos_call;

/**
 * It makes calls, serves them, or both.
 */
typedef struct petasos_engine petasos_engine;

/**
 * A handle to exposed memory, for a call's arguments or reply. Once the owner has reclaimed the memory,
 * every use fails with PETASOS_REVOKED.
 */
typedef struct petasos_handle petasos_handle;

/**
 * Bytes of yours, or a pool's buffer, to expose, pull into or push. It serves one exposure or one
 * transfer at a time.
 *
 * From the start of either, the bytes are in use: they must stay valid, nothing may write them, and
 * if Petasos may write them nothing may read them. They are yours again when the transfer has
 * succeeded, or when petasos_memory_reclaim has. An error or a timeout alone does not give them back.
 */
typedef struct petasos_memory petasos_memory;

/**
 * Another engine. It connects on its first call, and again on the first after its link has ended.
 */
typedef struct petasos_peer petasos_peer;

/**
 * A call or a transfer that has started. Give it to petasos_pending_wait or petasos_pending_cancel,
 * either of which frees it.
 */
typedef struct petasos_pending petasos_pending;

/**
 * A fixed number of equal buffers, which are the fastest memory for transfers. Over shm://, a peer that
 * is lent one of them can read them all.
 */
typedef struct petasos_pool petasos_pool;

/**
 * Arguments or a reply, to be read in the order in which they were written. The strings, bytes and
 * handles that it yields are lent until it gets another message or is freed.
 *
 * Once a read has failed, so does every later one, and petasos_reader_finish. So it is enough to
 * check that before the values are used.
 */
typedef struct petasos_reader petasos_reader;

/**
 * The duty to answer a call. Until it is done, the call counts against the engine's limits, even if
 * its caller has gone.
 */
typedef struct petasos_responder petasos_responder;

/**
 * A remote procedure, which client and server define alike. Calls and registrations copy it.
 */
typedef struct petasos_rpc petasos_rpc;

/**
 * Arguments or a reply, value after value, in the order of the Rust type's fields. It keeps copies.
 *
 * Once a write has failed, so does every later one, and any call or reply that takes the writer.
 * So it is enough to check that.
 */
typedef struct petasos_writer petasos_writer;

/**
 * PETASOS_OK, or what went wrong. A later release may add more.
 */
typedef int32_t petasos_status;

/**
 * Registers the handlers of an engine before any peer is let in.
 */
typedef petasos_status (*petasos_prepare)(const petasos_engine *engine, void *data);

/**
 * What a handle lets its holder do.
 */
typedef int32_t petasos_access;

/**
 * Reads `args`, writes `reply`, and returns PETASOS_OK. Those two and `call` are lent until it returns.
 *
 * Any other status fails the call, with the text of this thread's last error if the handler has had
 * one with that status: see petasos_fail. A failed read or write fails the call too. A handler must
 * return: no C++ exception, longjmp or pthread_exit may leave it.
 */
typedef petasos_status (*petasos_handler)(const petasos_call *call,
                                          petasos_reader *args,
                                          petasos_writer *reply,
                                          void *data);

/**
 * Gives `responder` to petasos_responder_send, now or later and on any thread. `call` and `args` are
 * lent until then.
 */
typedef void (*petasos_deferred_handler)(const petasos_call *call,
                                         petasos_reader *args,
                                         petasos_responder *responder,
                                         void *data);

/**
 * Which library the other side has registered an RPC with, at a "mercury+" address.
 */
typedef int32_t petasos_dialect;

/**
 * Success.
 */
#define PETASOS_OK 0

/**
 * The handler failed with an error of the RPC's own type; see petasos_rpc_set_app_errors.
 */
#define PETASOS_APP_ERROR -1

/**
 * Anything else.
 */
#define PETASOS_OTHER 1

/**
 * An address, setting or argument is not valid.
 */
#define PETASOS_INVALID_INPUT 2

/**
 * The transport or method is not available here.
 */
#define PETASOS_UNSUPPORTED 3

/**
 * No link to the peer could be made.
 */
#define PETASOS_UNREACHABLE 4

/**
 * The link to the peer ended.
 */
#define PETASOS_DISCONNECTED 5

/**
 * The deadline passed.
 */
#define PETASOS_TIMED_OUT 6

/**
 * The call that this work belongs to was cancelled.
 */
#define PETASOS_CANCELLED 7

/**
 * This engine, or the peer's, is shutting down or has closed.
 */
#define PETASOS_SHUT_DOWN 8

/**
 * The peer broke the wire protocol.
 */
#define PETASOS_PROTOCOL 9

/**
 * The two sides have different versions of the wire protocol or of an RPC.
 */
#define PETASOS_VERSION_MISMATCH 10

/**
 * The peer is not admitted, or the memory is not exposed for this access.
 */
#define PETASOS_PERMISSION_DENIED 11

/**
 * The peer has no handler for the RPC.
 */
#define PETASOS_UNKNOWN_RPC 12

/**
 * Arguments or a reply could not be encoded or decoded.
 */
#define PETASOS_ENCODING 13

/**
 * The handler ended without a reply.
 */
#define PETASOS_HANDLER_FAILED 14

/**
 * A message is over the size limit.
 */
#define PETASOS_TOO_LARGE 15

/**
 * Descriptors, memory or room in a queue ran out. Trying again later may work.
 */
#define PETASOS_EXHAUSTED 16

/**
 * The memory behind a handle was reclaimed, or its owner restarted.
 */
#define PETASOS_REVOKED 17

/**
 * A range lies outside its memory, or a word is misaligned.
 */
#define PETASOS_OUT_OF_RANGE 18

/**
 * The checksums of the two ends of a transfer differ.
 */
#define PETASOS_CORRUPTED 19

/**
 * The fabric reported an error, or its ports do not fit together.
 */
#define PETASOS_FABRIC 20

/**
 * The operating system, a file or a device reported an error.
 */
#define PETASOS_IO 21

/**
 * The address or RPC name is already taken.
 */
#define PETASOS_ALREADY_EXISTS 22

/**
 * The call is not allowed here: a wait in a handler that must not block, or any use after fork.
 */
#define PETASOS_WRONG_CONTEXT 23

/**
 * Memory cannot be returned, because nothing proves that the peer has let go of it.
 */
#define PETASOS_QUARANTINED 24



/**
 * It may pull: Rust's `RemoteRead`.
 */
#define PETASOS_READ 1

/**
 * It may push: Rust's `RemoteWrite`.
 */
#define PETASOS_WRITE 2

/**
 * It may do both: Rust's `RemoteReadWrite`.
 */
#define PETASOS_READ_WRITE 3

/**
 * MARGO_REGISTER, or MARGO_REGISTER_PROVIDER with the RPC's service. It is the default.
 */
#define PETASOS_DIALECT_MARGO 0

/**
 * Thallium's engine.define, whose strings are those of C++.
 */
#define PETASOS_DIALECT_THALLIUM 1

/**
 * HG_Register_name.
 */
#define PETASOS_DIALECT_MERCURY 2

/**
 * HG_Register, with a number as the id.
 */
#define PETASOS_DIALECT_MERCURY_ID 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The text of this thread's last error, or "". It names the operation, the peer and the likely cure.
 *
 * It is lent until this thread next fails, or blocks in Petasos, where a handler may fail.
 */
const char *petasos_error_text(void);

/**
 * Whether the call that failed last on this thread may have run. If not, it is safe to repeat.
 */
bool petasos_error_may_have_run(void);

/**
 * Whether this thread's last error is one that a peer's handler returned.
 */
bool petasos_error_is_from_handler(void);

/**
 * Makes this the thread's last error, and returns `status`. A handler ends with
 * `return petasos_fail(PETASOS_OTHER, "why");` to give its caller that status and text.
 */
petasos_status petasos_fail(petasos_status status, const char *message);

/**
 * Makes an engine with the default settings. It listens at `listen`, or nowhere if that is NULL.
 */
petasos_status petasos_engine_new(const char *listen, petasos_engine **engine);

/**
 * Makes a builder, with the default settings and no address.
 */
petasos_status petasos_builder_new(petasos_builder **builder);

/**
 * Listens at `addr` too. Port 0, or no name, picks a free one, and a bare scheme such as "tcp://"
 * listens on loopback.
 */
petasos_status petasos_builder_listen(petasos_builder *builder, const char *addr);

/**
 * Listens so that `server` and its neighbours can connect. A client needs this only if its handles
 * are passed on to other servers.
 */
petasos_status petasos_builder_listen_facing(petasos_builder *builder, const char *server);

/**
 * Changes the settings that `toml` names, as in "limits.timeout = '5s'", and keeps the others. It
 * may be a whole configuration file. After an error nothing has changed.
 */
petasos_status petasos_builder_configure(petasos_builder *builder, const char *toml);

/**
 * Sets whether a background thread drives the engine while no thread waits on it, as it does by
 * default. Without one, nothing happens outside petasos_engine_progress and the functions that block.
 */
petasos_status petasos_builder_background(petasos_builder *builder,
                                          bool background);

/**
 * Builds an engine, which is listening when this returns.
 *
 * `prepare` may be NULL. Otherwise it is called with the new engine and `data` before any peer is let
 * in, so that no call finds a handler missing. If it fails, so does this, and that engine is gone.
 */
petasos_status petasos_builder_build(const petasos_builder *builder,
                                     petasos_prepare prepare,
                                     void *data,
                                     petasos_engine **engine);

/**
 * Frees a builder. Its engines go on.
 */
petasos_status petasos_builder_free(petasos_builder *builder);

/**
 * Where the engine listens, to give to clients; or "" if it does not. It is lent until the engine
 * is freed.
 */
petasos_status petasos_engine_addr(const petasos_engine *engine, const char **addr);

/**
 * Writes the engine's address to the file at `path`, atomically.
 */
petasos_status petasos_addr_file_write(const char *path, const petasos_engine *engine);

/**
 * Waits until the file at `path` holds an address, by default for 30 s, and copies that to `buffer`.
 * If `size` bytes are too few, it fails with PETASOS_TOO_LARGE. This drives no engine.
 */
petasos_status petasos_addr_file_read(const char *path,
                                      int64_t timeout_ms,
                                      char *buffer,
                                      size_t size);

/**
 * Drives the engine until something has happened or the timeout has passed, which by default it never
 * does. A timeout of 0 runs one round. `moved` says whether anything happened, and may be NULL.
 */
petasos_status petasos_engine_progress(const petasos_engine *engine,
                                       int64_t timeout_ms,
                                       bool *moved);

/**
 * Makes a descriptor for your own event loop, of an engine without a background thread. Whenever it
 * is readable, call petasos_engine_progress with a timeout of 0 until nothing moves. You close it.
 * On failure it is -1.
 */
petasos_status petasos_engine_descriptor(const petasos_engine *engine, int *descriptor);

/**
 * Sends what has been started. Of several operations started in a row, only the first leaves at once;
 * the rest leave together, at the next wait or within about a millisecond.
 */
petasos_status petasos_engine_flush(const petasos_engine *engine);

/**
 * Begins to shut down, and returns at once, so a handler may call it. New calls are refused; the
 * others have `grace_ms` to finish, and are then cancelled.
 */
petasos_status petasos_engine_shutdown(const petasos_engine *engine, uint64_t grace_ms);

/**
 * Has SIGINT or SIGTERM begin such a shutdown, and a second one end the grace period. Petasos
 * handles no signal unless this is called.
 */
petasos_status petasos_engine_shutdown_on_signals(const petasos_engine *engine, uint64_t grace_ms);

/**
 * Blocks until the engine has closed, by default for ever. A daemon's main thread waits here.
 */
petasos_status petasos_engine_closed(const petasos_engine *engine, int64_t timeout_ms);

/**
 * Shuts the engine down, with no grace period unless one has begun, and frees it. This blocks until
 * it has closed and each of its handlers has returned, so their `data` is then yours again. They may
 * use the engine until they return.
 *
 * In one of its handlers, or in any that must not block, this fails and does nothing.
 */
petasos_status petasos_engine_free(petasos_engine *engine);

/**
 * One of the engine's counters, such as "calls_started" or "quarantined_bytes". The error for an
 * unknown name lists them all.
 */
petasos_status petasos_engine_counter(const petasos_engine *engine,
                                      const char *name,
                                      uint64_t *value);

/**
 * Copies the counters, and each handler's calls, errors and times, to `buffer` as JSON.
 *
 * If `size` bytes are too few, it fails with PETASOS_TOO_LARGE. Either way `needed`, which may be
 * NULL, gets the size of the text with its zero; that grows as the numbers do.
 */
petasos_status petasos_engine_stats(const petasos_engine *engine,
                                    char *buffer,
                                    size_t size,
                                    size_t *needed);

/**
 * Makes an empty writer.
 */
petasos_status petasos_writer_new(petasos_writer **writer);

/**
 * Empties a writer, and forgets its error. It keeps its room for the next message.
 */
petasos_status petasos_writer_clear(petasos_writer *writer);

/**
 * Frees a writer.
 */
petasos_status petasos_writer_free(petasos_writer *writer);

/**
 * Appends a `bool`.
 */
petasos_status petasos_write_bool(petasos_writer *writer, bool value);

/**
 * Appends a `u8`.
 */
petasos_status petasos_write_u8(petasos_writer *writer, uint8_t value);

/**
 * Appends a `u16`.
 */
petasos_status petasos_write_u16(petasos_writer *writer, uint16_t value);

/**
 * Appends a `u32`.
 */
petasos_status petasos_write_u32(petasos_writer *writer, uint32_t value);

/**
 * Appends a `u64`.
 */
petasos_status petasos_write_u64(petasos_writer *writer, uint64_t value);

/**
 * Appends an `i8`.
 */
petasos_status petasos_write_i8(petasos_writer *writer, int8_t value);

/**
 * Appends an `i16`.
 */
petasos_status petasos_write_i16(petasos_writer *writer, int16_t value);

/**
 * Appends an `i32`.
 */
petasos_status petasos_write_i32(petasos_writer *writer, int32_t value);

/**
 * Appends an `i64`.
 */
petasos_status petasos_write_i64(petasos_writer *writer, int64_t value);

/**
 * Appends an `f32`.
 */
petasos_status petasos_write_f32(petasos_writer *writer, float value);

/**
 * Appends an `f64`.
 */
petasos_status petasos_write_f64(petasos_writer *writer, double value);

/**
 * Appends a `String`.
 */
petasos_status petasos_write_string(petasos_writer *writer, const char *value);

/**
 * Appends bytes with their length: a `Bytes` or a `Vec<u8>`. If there are none, `bytes` may be NULL.
 */
petasos_status petasos_write_bytes(petasos_writer *writer,
                                   const void *bytes,
                                   size_t len);

/**
 * Appends bytes without their length: a `[u8; len]`, or on a little-endian host an array of numbers.
 */
petasos_status petasos_write_raw(petasos_writer *writer,
                                 const void *bytes,
                                 size_t len);

/**
 * Begins a list or a map. Its `len` elements, or keys and values in turn, are to follow.
 */
petasos_status petasos_write_len(petasos_writer *writer, size_t len);

/**
 * Begins an `Option`. If it is `Some`, its value is to follow.
 */
petasos_status petasos_write_option(petasos_writer *writer, bool is_some);

/**
 * Begins an enum, whose variants count from 0. That variant's fields are to follow.
 */
petasos_status petasos_write_variant(petasos_writer *writer, uint32_t index);

/**
 * Appends a `RemoteRead`, a `RemoteWrite` or a `RemoteReadWrite`, as the handle's access says.
 */
petasos_status petasos_write_handle(petasos_writer *writer, const petasos_handle *handle);

/**
 * Appends a `petasos::Error` with this status. It has the text of this thread's last error, if that
 * has the same status.
 */
petasos_status petasos_write_error(petasos_writer *writer, petasos_status status);

/**
 * Makes a reader, for calls to put their replies in.
 */
petasos_status petasos_reader_new(petasos_reader **reader);

/**
 * Fails if any read has, or if bytes are left over: the two sides then disagree on the RPC's types.
 */
petasos_status petasos_reader_finish(petasos_reader *reader);

/**
 * Frees a reader.
 */
petasos_status petasos_reader_free(petasos_reader *reader);

/**
 * Reads a `bool`.
 */
petasos_status petasos_read_bool(petasos_reader *reader, bool *value);

/**
 * Reads a `u8`.
 */
petasos_status petasos_read_u8(petasos_reader *reader, uint8_t *value);

/**
 * Reads a `u16`.
 */
petasos_status petasos_read_u16(petasos_reader *reader, uint16_t *value);

/**
 * Reads a `u32`.
 */
petasos_status petasos_read_u32(petasos_reader *reader, uint32_t *value);

/**
 * Reads a `u64`.
 */
petasos_status petasos_read_u64(petasos_reader *reader, uint64_t *value);

/**
 * Reads an `i8`.
 */
petasos_status petasos_read_i8(petasos_reader *reader, int8_t *value);

/**
 * Reads an `i16`.
 */
petasos_status petasos_read_i16(petasos_reader *reader, int16_t *value);

/**
 * Reads an `i32`.
 */
petasos_status petasos_read_i32(petasos_reader *reader, int32_t *value);

/**
 * Reads an `i64`.
 */
petasos_status petasos_read_i64(petasos_reader *reader, int64_t *value);

/**
 * Reads an `f32`.
 */
petasos_status petasos_read_f32(petasos_reader *reader, float *value);

/**
 * Reads an `f64`.
 */
petasos_status petasos_read_f64(petasos_reader *reader, double *value);

/**
 * Reads a `String`, which is "" on failure. One with a zero byte in it is an error: read such
 * strings as bytes.
 */
petasos_status petasos_read_string(petasos_reader *reader, const char **value);

/**
 * Reads bytes with their length. They have no alignment.
 */
petasos_status petasos_read_bytes(petasos_reader *reader, const void **bytes, size_t *len);

/**
 * Copies `len` bytes that were written without a length to `buffer`. On failure it may hold any of them.
 */
petasos_status petasos_read_raw(petasos_reader *reader,
                                void *buffer,
                                size_t len);

/**
 * Reads the length of a list or a map. One above the number of bytes that are left is an error, so a
 * peer cannot make you allocate far more than it sent.
 */
petasos_status petasos_read_len(petasos_reader *reader,
                                size_t *len);

/**
 * Reads whether an `Option` is `Some`.
 */
petasos_status petasos_read_option(petasos_reader *reader, bool *is_some);

/**
 * Reads which variant an enum has.
 */
petasos_status petasos_read_variant(petasos_reader *reader, uint32_t *index);

/**
 * Reads a handle, which must have exactly this access.
 */
petasos_status petasos_read_handle(petasos_reader *reader,
                                   petasos_access access,
                                   const petasos_handle **handle);

/**
 * Reads a `petasos::Error`. It becomes this thread's last error, and `status` gets its status.
 */
petasos_status petasos_read_error(petasos_reader *reader, petasos_status *status);

/**
 * Makes the RPC of this name, at version 1, in service 0. Each different name is kept until the
 * process ends.
 */
petasos_status petasos_rpc_new(const char *name, petasos_rpc **rpc);

/**
 * Sets its version. A server answers only those that it has registered, and may register several.
 */
petasos_status petasos_rpc_set_version(petasos_rpc *rpc, uint16_t version);

/**
 * Sets which instance of its service it belongs to. Each has handlers of its own. To Margo, this is
 * the provider's id.
 */
petasos_status petasos_rpc_set_service(petasos_rpc *rpc, uint16_t id);

/**
 * Sets how many of its calls a server runs at once. More wait their turn.
 */
petasos_status petasos_rpc_set_max_calls(petasos_rpc *rpc, size_t count);

/**
 * Declares it harmless to run twice. A retrying peer then repeats a call even if that may have run.
 */
petasos_status petasos_rpc_set_idempotent(petasos_rpc *rpc);

/**
 * Declares that its errors have a type of their own, as with the third parameter of Rust's `Rpc`.
 *
 * A handler then fails by writing such a value as its reply, and returning PETASOS_APP_ERROR. The
 * caller gets that status, and reads the value from the reply. Any other failure of the handler
 * reaches it as PETASOS_ENCODING, with the text.
 */
petasos_status petasos_rpc_set_app_errors(petasos_rpc *rpc);

/**
 * Frees it. Its handlers stay registered.
 */
petasos_status petasos_rpc_free(petasos_rpc *rpc);

/**
 * Makes the peer at `addr`. This may block to look up a name or to open a fabric.
 */
petasos_status petasos_engine_peer(const petasos_engine *engine,
                                   const char *addr,
                                   petasos_peer **peer);

/**
 * Makes the peer whose address is in the file at `path`, which need not exist yet. A call reads the
 * file whenever no link is up, so it finds a server that has restarted elsewhere.
 */
petasos_status petasos_engine_peer_from_file(const petasos_engine *engine,
                                             const char *path,
                                             petasos_peer **peer);

/**
 * Makes the engine its own peer, whether or not it listens.
 */
petasos_status petasos_engine_local_peer(const petasos_engine *engine, petasos_peer **peer);

/**
 * Makes a copy, which shares the link. That of a call's peer outlasts the call, for as long as the
 * link does.
 */
petasos_status petasos_peer_clone(const petasos_peer *peer, petasos_peer **copy);

/**
 * Makes a copy whose calls wait for their server, and try again until their deadline. A call is
 * repeated only if it did not run, or its RPC is idempotent.
 */
petasos_status petasos_peer_retrying(const petasos_peer *peer, petasos_peer **copy);

/**
 * Frees a peer. What it has started goes on.
 */
petasos_status petasos_peer_free(petasos_peer *peer);

/**
 * Blocks for a round trip, which any engine answers.
 */
petasos_status petasos_peer_ping(const petasos_peer *peer, int64_t timeout_ms);

/**
 * Calls `rpc`, blocks until that ends, and puts the reply in `reply`. If the handler fails, this
 * returns its status, with its text.
 *
 * `args` may be NULL if there are none, and `reply` if it is not wanted.
 */
petasos_status petasos_peer_call(const petasos_peer *peer,
                                 const petasos_rpc *rpc,
                                 const petasos_writer *args,
                                 int64_t timeout_ms,
                                 petasos_reader *reply);

/**
 * Starts such a call. `args` is yours again at once.
 */
petasos_status petasos_peer_call_start(const petasos_peer *peer,
                                       const petasos_rpc *rpc,
                                       const petasos_writer *args,
                                       int64_t timeout_ms,
                                       petasos_pending **pending);

/**
 * Calls `rpc` one way, and blocks until the request has left. Nothing tells whether the handler ran.
 */
petasos_status petasos_peer_notify(const petasos_peer *peer,
                                   const petasos_rpc *rpc,
                                   const petasos_writer *args,
                                   int64_t timeout_ms);

/**
 * Starts such a call. It is sent even if `pending` is cancelled.
 */
petasos_status petasos_peer_notify_start(const petasos_peer *peer,
                                         const petasos_rpc *rpc,
                                         const petasos_writer *args,
                                         int64_t timeout_ms,
                                         petasos_pending **pending);

/**
 * Says whether it has ended, so that waiting would not block. This makes no progress: without a
 * background thread, call petasos_engine_progress between tests.
 */
petasos_status petasos_pending_is_finished(petasos_pending *pending, bool *is_finished);

/**
 * Blocks until it has ended, frees it whatever came of it, and returns its status. The reply of a
 * call goes to `reply`, which may be NULL.
 *
 * A handler that must not block may call this once petasos_pending_is_finished has said that it has ended.
 */
petasos_status petasos_pending_wait(petasos_pending *pending,
                                    petasos_reader *reply);

/**
 * Blocks until one of `count` operations has ended, and gives the index of the first that has. Take
 * its result with petasos_pending_wait. Entries that are NULL are passed over; one must not be.
 *
 * This drives `engine`, and by default has no timeout. If one passes, it fails with PETASOS_TIMED_OUT
 * and the operations go on. On failure `index` is `count`.
 */
petasos_status petasos_pending_wait_any(const petasos_engine *engine,
                                        petasos_pending *const *pendings,
                                        size_t count,
                                        int64_t timeout_ms,
                                        size_t *index);

/**
 * Cancels it, if it has not ended, and frees it. It may be NULL. A handler that has begun is told,
 * and is not interrupted. The memory of a transfer is yours once petasos_memory_reclaim says so.
 */
petasos_status petasos_pending_cancel(petasos_pending *pending);

/**
 * Serves `rpc` with a handler that runs in the progress loop, and so must not block or compute for
 * long. That is on whichever thread drives the engine: one at a time for each of its cores.
 *
 * `data` is passed to the handler, and is in use until the engine has been freed.
 */
petasos_status petasos_engine_register(const petasos_engine *engine,
                                       const petasos_rpc *rpc,
                                       petasos_handler handler,
                                       void *data);

/**
 * The same with a handler that may block, as for a pull. It runs on the engine's worker threads,
 * several calls at once.
 */
petasos_status petasos_engine_register_blocking(const petasos_engine *engine,
                                                const petasos_rpc *rpc,
                                                petasos_handler handler,
                                                void *data);

/**
 * The same with a handler that replies later. It runs in the progress loop, and must not block.
 */
petasos_status petasos_engine_register_deferred(const petasos_engine *engine,
                                                const petasos_rpc *rpc,
                                                petasos_deferred_handler handler,
                                                void *data);

/**
 * Stops serving `rpc`. Calls that the engine has already taken up still run.
 */
petasos_status petasos_engine_unregister(const petasos_engine *engine, const petasos_rpc *rpc);

/**
 * The caller: to pull from, push to, or call back, although it need not listen. It is lent for as long
 * as `call` is. What goes through it has the call's deadline and cancellation, on any thread.
 */
petasos_status petasos_call_peer(const petasos_call *call,
                                 const petasos_peer **peer);

/**
 * Fails if the work is no longer wanted: the deadline has passed, the caller has cancelled or gone,
 * or the engine's grace period is over. A handler is never interrupted, so a long one should ask.
 */
petasos_status petasos_call_check(const petasos_call *call);

/**
 * The whole milliseconds until its deadline.
 */
petasos_status petasos_call_remaining(const petasos_call *call, int64_t *remaining_ms);

/**
 * Answers as a petasos_handler does that has written `reply` and returns `status`, and frees the
 * responder. `reply` stays yours, and may be NULL if it is empty. This does not block, and does not
 * tell whether the caller still waits.
 */
petasos_status petasos_responder_send(petasos_responder *responder,
                                      petasos_status status,
                                      const petasos_writer *reply);

/**
 * Describes `len` bytes of yours. Nothing touches them yet. They may be constant if they are only
 * ever pushed or exposed for reading.
 */
petasos_status petasos_memory_new(void *bytes, size_t len, petasos_memory **memory);

/**
 * Describes a column, a block or any regular view of an array of yours, whose first element is at
 * `first`. Each of the `axes` has a count, and a stride in bytes, which may be negative.
 *
 * The elements travel end to end, the last axis varying fastest, and offsets count those bytes. The
 * bytes between them stay yours. A view that may overlap itself can only be read.
 */
petasos_status petasos_memory_new_strided(void *first,
                                          size_t element_size,
                                          size_t axes,
                                          const size_t *counts,
                                          const ptrdiff_t *strides,
                                          petasos_memory **memory);

/**
 * Where its first byte is, and how many it has. Either result may be NULL.
 */
petasos_status petasos_memory_data(const petasos_memory *memory, void **bytes, size_t *len);

/**
 * Gives whoever gets `handle` this access to the memory, until it is reclaimed. The handle is lent
 * until the memory is exposed again or freed.
 */
petasos_status petasos_engine_expose(const petasos_engine *engine,
                                     petasos_memory *memory,
                                     petasos_access access,
                                     const petasos_handle **handle);

/**
 * Shuts peers out, and blocks until nothing can touch the bytes, by default for at most 30 s. Call it
 * after an exposure, and after a transfer that failed or was cancelled; it is harmless otherwise.
 *
 * PETASOS_OK means that the bytes are yours again: no peer changes them, however late it is. With any
 * other status they are not, and must be neither freed nor reused. PETASOS_QUARANTINED means that a
 * peer or a device may still touch them: ask again later. If the proof never comes they stay so for
 * good, even once the engine is gone.
 *
 * A handler that must not block may call this. It then gets the answer without a wait.
 */
petasos_status petasos_memory_reclaim(petasos_memory *memory,
                                      int64_t timeout_ms);

/**
 * Frees the description, in any case, and never the bytes. If they are yours, it first reclaims them
 * with the default timeout, and returns that status.
 *
 * For a pool's buffer it neither blocks nor fails. That goes back to its pool once nothing can touch it.
 */
petasos_status petasos_memory_free(petasos_memory *memory);

/**
 * Makes a pool of `count` buffers of `size` bytes.
 */
petasos_status petasos_engine_pool(const petasos_engine *engine,
                                   size_t count,
                                   size_t size,
                                   petasos_pool **pool);

/**
 * Takes a buffer, and blocks for its turn if there is none. It holds what its last user left.
 * petasos_memory_data says where it is, and petasos_memory_free gives it back.
 */
petasos_status petasos_pool_get(const petasos_pool *pool,
                                int64_t timeout_ms,
                                petasos_memory **buffer);

/**
 * Takes a buffer if there is one, and otherwise fails with PETASOS_EXHAUSTED.
 */
petasos_status petasos_pool_try_get(const petasos_pool *pool, petasos_memory **buffer);

/**
 * Frees a pool. Buffers that were taken stay valid.
 */
petasos_status petasos_pool_free(petasos_pool *pool);

/**
 * Its number of bytes. That of a peer's handle is the peer's claim: do not allocate by it unchecked.
 */
petasos_status petasos_handle_len(const petasos_handle *handle,
                                  uint64_t *len);

/**
 * Makes a handle to a part, or to all, of those bytes. It is yours, so this also keeps a lent handle.
 */
petasos_status petasos_handle_slice(const petasos_handle *handle,
                                    uint64_t offset,
                                    uint64_t len,
                                    petasos_handle **slice);

/**
 * Frees a handle that petasos_handle_slice made. The memory stays exposed.
 */
petasos_status petasos_handle_free(petasos_handle *handle);

/**
 * Copies `len` bytes from a handle that came from `peer` into local memory, and blocks until they are
 * there. If it fails, that memory is in use until petasos_memory_reclaim succeeds.
 */
petasos_status petasos_peer_pull(const petasos_peer *peer,
                                 const petasos_handle *from,
                                 uint64_t from_offset,
                                 petasos_memory *into,
                                 uint64_t into_offset,
                                 uint64_t len,
                                 int64_t timeout_ms);

/**
 * Starts such a pull.
 */
petasos_status petasos_peer_pull_start(const petasos_peer *peer,
                                       const petasos_handle *from,
                                       uint64_t from_offset,
                                       petasos_memory *into,
                                       uint64_t into_offset,
                                       uint64_t len,
                                       int64_t timeout_ms,
                                       petasos_pending **pending);

/**
 * Copies `len` bytes from local memory into a handle that came from `peer`, and blocks until they are
 * there. If it fails, that memory is in use until petasos_memory_reclaim succeeds.
 */
petasos_status petasos_peer_push(const petasos_peer *peer,
                                 petasos_memory *from,
                                 uint64_t from_offset,
                                 const petasos_handle *into,
                                 uint64_t into_offset,
                                 uint64_t len,
                                 int64_t timeout_ms);

/**
 * Starts such a push.
 */
petasos_status petasos_peer_push_start(const petasos_peer *peer,
                                       petasos_memory *from,
                                       uint64_t from_offset,
                                       const petasos_handle *into,
                                       uint64_t into_offset,
                                       uint64_t len,
                                       int64_t timeout_ms,
                                       petasos_pending **pending);

/**
 * Sets an RPC's dialect. `id` is for PETASOS_DIALECT_MERCURY_ID, and must otherwise be 0.
 */
petasos_status petasos_rpc_set_dialect(petasos_rpc *rpc, petasos_dialect dialect, uint64_t id);

/**
 * Copies to `buffer` the address for Mercury's own spelling of an address or a protocol, such as
 * "ofi+tcp". If `size` bytes are too few, it fails with PETASOS_TOO_LARGE.
 */
petasos_status petasos_mercury_from_text(const char *spelling, char *buffer, size_t size);

/**
 * Copies to `buffer` what Mercury looks up to reach `addr`, which must have a "mercury+" address among
 * its own. If `size` bytes are too few, it fails with PETASOS_TOO_LARGE.
 */
petasos_status petasos_mercury_to_text(const char *addr,
                                       char *buffer,
                                       size_t size);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PETASOS_H */
