! Petasos for Fortran 2018, generated from petasos.h, which documents each function.
! Compile this file with your program, and link with libpetasos.
!
! An object, and any other pointer, is a type(c_ptr). Text that you pass ends with a zero, which
! petasos_c_string adds; petasos_f_string copies text that you get. Unsigned integers are signed.
module petasos
  use, intrinsic :: iso_c_binding
  implicit none

  integer, parameter :: petasos_status = c_int32_t, petasos_access = c_int32_t
  integer, parameter :: petasos_dialect = c_int32_t
  integer(c_int32_t), parameter :: PETASOS_MAJOR = 0
  integer(c_int32_t), parameter :: PETASOS_MINOR = 1
  integer(c_int32_t), parameter :: PETASOS_PATCH = 0
  integer(c_size_t), parameter :: PETASOS_ADDR_SIZE = 2049
  integer(c_int64_t), parameter :: PETASOS_DEFAULT_TIMEOUT = -1
  integer(c_int32_t), parameter :: PETASOS_OK = 0
  integer(c_int32_t), parameter :: PETASOS_APP_ERROR = -1
  integer(c_int32_t), parameter :: PETASOS_OTHER = 1
  integer(c_int32_t), parameter :: PETASOS_INVALID_INPUT = 2
  integer(c_int32_t), parameter :: PETASOS_UNSUPPORTED = 3
  integer(c_int32_t), parameter :: PETASOS_UNREACHABLE = 4
  integer(c_int32_t), parameter :: PETASOS_DISCONNECTED = 5
  integer(c_int32_t), parameter :: PETASOS_TIMED_OUT = 6
  integer(c_int32_t), parameter :: PETASOS_CANCELLED = 7
  integer(c_int32_t), parameter :: PETASOS_SHUT_DOWN = 8
  integer(c_int32_t), parameter :: PETASOS_PROTOCOL = 9
  integer(c_int32_t), parameter :: PETASOS_VERSION_MISMATCH = 10
  integer(c_int32_t), parameter :: PETASOS_PERMISSION_DENIED = 11
  integer(c_int32_t), parameter :: PETASOS_UNKNOWN_RPC = 12
  integer(c_int32_t), parameter :: PETASOS_ENCODING = 13
  integer(c_int32_t), parameter :: PETASOS_HANDLER_FAILED = 14
  integer(c_int32_t), parameter :: PETASOS_TOO_LARGE = 15
  integer(c_int32_t), parameter :: PETASOS_EXHAUSTED = 16
  integer(c_int32_t), parameter :: PETASOS_REVOKED = 17
  integer(c_int32_t), parameter :: PETASOS_OUT_OF_RANGE = 18
  integer(c_int32_t), parameter :: PETASOS_CORRUPTED = 19
  integer(c_int32_t), parameter :: PETASOS_FABRIC = 20
  integer(c_int32_t), parameter :: PETASOS_IO = 21
  integer(c_int32_t), parameter :: PETASOS_ALREADY_EXISTS = 22
  integer(c_int32_t), parameter :: PETASOS_WRONG_CONTEXT = 23
  integer(c_int32_t), parameter :: PETASOS_QUARANTINED = 24
  integer(c_int32_t), parameter :: PETASOS_READ = 1
  integer(c_int32_t), parameter :: PETASOS_WRITE = 2
  integer(c_int32_t), parameter :: PETASOS_READ_WRITE = 3
  integer(c_int32_t), parameter :: PETASOS_DIALECT_MARGO = 0
  integer(c_int32_t), parameter :: PETASOS_DIALECT_THALLIUM = 1
  integer(c_int32_t), parameter :: PETASOS_DIALECT_MERCURY = 2
  integer(c_int32_t), parameter :: PETASOS_DIALECT_MERCURY_ID = 3

  interface
    function petasos_error_text() bind(c)
      import
      type(c_ptr) :: petasos_error_text
    end function
    function petasos_error_may_have_run() bind(c)
      import
      logical(c_bool) :: petasos_error_may_have_run
    end function
    function petasos_error_is_from_handler() bind(c)
      import
      logical(c_bool) :: petasos_error_is_from_handler
    end function
    function petasos_fail(status, message) bind(c)
      import
      integer(petasos_status), value :: status
      character(kind=c_char), intent(in) :: message(*)
      integer(petasos_status) :: petasos_fail
    end function
    function petasos_engine_new(listen, engine) bind(c)
      import
      character(kind=c_char), intent(in), optional :: listen(*)
      type(c_ptr), intent(out) :: engine
      integer(petasos_status) :: petasos_engine_new
    end function
    function petasos_builder_new(builder) bind(c)
      import
      type(c_ptr), intent(out) :: builder
      integer(petasos_status) :: petasos_builder_new
    end function
    function petasos_builder_listen(builder, addr) bind(c)
      import
      type(c_ptr), value :: builder
      character(kind=c_char), intent(in) :: addr(*)
      integer(petasos_status) :: petasos_builder_listen
    end function
    function petasos_builder_listen_facing(builder, server) bind(c)
      import
      type(c_ptr), value :: builder
      character(kind=c_char), intent(in) :: server(*)
      integer(petasos_status) :: petasos_builder_listen_facing
    end function
    function petasos_builder_configure(builder, toml) bind(c)
      import
      type(c_ptr), value :: builder
      character(kind=c_char), intent(in) :: toml(*)
      integer(petasos_status) :: petasos_builder_configure
    end function
    function petasos_builder_background(builder, background) bind(c)
      import
      type(c_ptr), value :: builder
      logical(c_bool), value :: background
      integer(petasos_status) :: petasos_builder_background
    end function
    function petasos_builder_build(builder, prepare, data, engine) bind(c)
      import
      type(c_ptr), value :: builder
      type(c_funptr), value :: prepare
      type(c_ptr), value :: data
      type(c_ptr), intent(out) :: engine
      integer(petasos_status) :: petasos_builder_build
    end function
    function petasos_builder_free(builder) bind(c)
      import
      type(c_ptr), value :: builder
      integer(petasos_status) :: petasos_builder_free
    end function
    function petasos_engine_addr(engine, addr) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), intent(out) :: addr
      integer(petasos_status) :: petasos_engine_addr
    end function
    function petasos_addr_file_write(path, engine) bind(c)
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), value :: engine
      integer(petasos_status) :: petasos_addr_file_write
    end function
    function petasos_addr_file_read(path, timeout_ms, buffer, size) bind(c)
      import
      character(kind=c_char), intent(in) :: path(*)
      integer(c_int64_t), value :: timeout_ms
      character(kind=c_char), intent(out) :: buffer(*)
      integer(c_size_t), value :: size
      integer(petasos_status) :: petasos_addr_file_read
    end function
    function petasos_engine_progress(engine, timeout_ms, moved) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int64_t), value :: timeout_ms
      logical(c_bool), intent(out) :: moved
      integer(petasos_status) :: petasos_engine_progress
    end function
    function petasos_engine_descriptor(engine, descriptor) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int), intent(out) :: descriptor
      integer(petasos_status) :: petasos_engine_descriptor
    end function
    function petasos_engine_flush(engine) bind(c)
      import
      type(c_ptr), value :: engine
      integer(petasos_status) :: petasos_engine_flush
    end function
    function petasos_engine_shutdown(engine, grace_ms) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int64_t), value :: grace_ms
      integer(petasos_status) :: petasos_engine_shutdown
    end function
    function petasos_engine_shutdown_on_signals(engine, grace_ms) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int64_t), value :: grace_ms
      integer(petasos_status) :: petasos_engine_shutdown_on_signals
    end function
    function petasos_engine_closed(engine, timeout_ms) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_engine_closed
    end function
    function petasos_engine_free(engine) bind(c)
      import
      type(c_ptr), value :: engine
      integer(petasos_status) :: petasos_engine_free
    end function
    function petasos_engine_counter(engine, name, value) bind(c)
      import
      type(c_ptr), value :: engine
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), intent(out) :: value
      integer(petasos_status) :: petasos_engine_counter
    end function
    function petasos_engine_stats(engine, buffer, size, needed) bind(c)
      import
      type(c_ptr), value :: engine
      character(kind=c_char), intent(out) :: buffer(*)
      integer(c_size_t), value :: size
      integer(c_size_t), intent(out) :: needed
      integer(petasos_status) :: petasos_engine_stats
    end function
    function petasos_writer_new(writer) bind(c)
      import
      type(c_ptr), intent(out) :: writer
      integer(petasos_status) :: petasos_writer_new
    end function
    function petasos_writer_clear(writer) bind(c)
      import
      type(c_ptr), value :: writer
      integer(petasos_status) :: petasos_writer_clear
    end function
    function petasos_writer_free(writer) bind(c)
      import
      type(c_ptr), value :: writer
      integer(petasos_status) :: petasos_writer_free
    end function
    function petasos_write_bool(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      logical(c_bool), value :: value
      integer(petasos_status) :: petasos_write_bool
    end function
    function petasos_write_u8(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int8_t), value :: value
      integer(petasos_status) :: petasos_write_u8
    end function
    function petasos_write_u16(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int16_t), value :: value
      integer(petasos_status) :: petasos_write_u16
    end function
    function petasos_write_u32(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int32_t), value :: value
      integer(petasos_status) :: petasos_write_u32
    end function
    function petasos_write_u64(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int64_t), value :: value
      integer(petasos_status) :: petasos_write_u64
    end function
    function petasos_write_i8(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int8_t), value :: value
      integer(petasos_status) :: petasos_write_i8
    end function
    function petasos_write_i16(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int16_t), value :: value
      integer(petasos_status) :: petasos_write_i16
    end function
    function petasos_write_i32(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int32_t), value :: value
      integer(petasos_status) :: petasos_write_i32
    end function
    function petasos_write_i64(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int64_t), value :: value
      integer(petasos_status) :: petasos_write_i64
    end function
    function petasos_write_f32(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      real(c_float), value :: value
      integer(petasos_status) :: petasos_write_f32
    end function
    function petasos_write_f64(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      real(c_double), value :: value
      integer(petasos_status) :: petasos_write_f64
    end function
    function petasos_write_string(writer, value) bind(c)
      import
      type(c_ptr), value :: writer
      character(kind=c_char), intent(in) :: value(*)
      integer(petasos_status) :: petasos_write_string
    end function
    function petasos_write_bytes(writer, bytes, len) bind(c)
      import
      type(c_ptr), value :: writer
      type(c_ptr), value :: bytes
      integer(c_size_t), value :: len
      integer(petasos_status) :: petasos_write_bytes
    end function
    function petasos_write_raw(writer, bytes, len) bind(c)
      import
      type(c_ptr), value :: writer
      type(c_ptr), value :: bytes
      integer(c_size_t), value :: len
      integer(petasos_status) :: petasos_write_raw
    end function
    function petasos_write_len(writer, len) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_size_t), value :: len
      integer(petasos_status) :: petasos_write_len
    end function
    function petasos_write_option(writer, is_some) bind(c)
      import
      type(c_ptr), value :: writer
      logical(c_bool), value :: is_some
      integer(petasos_status) :: petasos_write_option
    end function
    function petasos_write_variant(writer, index) bind(c)
      import
      type(c_ptr), value :: writer
      integer(c_int32_t), value :: index
      integer(petasos_status) :: petasos_write_variant
    end function
    function petasos_write_handle(writer, handle) bind(c)
      import
      type(c_ptr), value :: writer
      type(c_ptr), value :: handle
      integer(petasos_status) :: petasos_write_handle
    end function
    function petasos_write_error(writer, status) bind(c)
      import
      type(c_ptr), value :: writer
      integer(petasos_status), value :: status
      integer(petasos_status) :: petasos_write_error
    end function
    function petasos_reader_new(reader) bind(c)
      import
      type(c_ptr), intent(out) :: reader
      integer(petasos_status) :: petasos_reader_new
    end function
    function petasos_reader_finish(reader) bind(c)
      import
      type(c_ptr), value :: reader
      integer(petasos_status) :: petasos_reader_finish
    end function
    function petasos_reader_free(reader) bind(c)
      import
      type(c_ptr), value :: reader
      integer(petasos_status) :: petasos_reader_free
    end function
    function petasos_read_bool(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      logical(c_bool), intent(out) :: value
      integer(petasos_status) :: petasos_read_bool
    end function
    function petasos_read_u8(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int8_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_u8
    end function
    function petasos_read_u16(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int16_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_u16
    end function
    function petasos_read_u32(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int32_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_u32
    end function
    function petasos_read_u64(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int64_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_u64
    end function
    function petasos_read_i8(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int8_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_i8
    end function
    function petasos_read_i16(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int16_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_i16
    end function
    function petasos_read_i32(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int32_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_i32
    end function
    function petasos_read_i64(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int64_t), intent(out) :: value
      integer(petasos_status) :: petasos_read_i64
    end function
    function petasos_read_f32(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      real(c_float), intent(out) :: value
      integer(petasos_status) :: petasos_read_f32
    end function
    function petasos_read_f64(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      real(c_double), intent(out) :: value
      integer(petasos_status) :: petasos_read_f64
    end function
    function petasos_read_string(reader, value) bind(c)
      import
      type(c_ptr), value :: reader
      type(c_ptr), intent(out) :: value
      integer(petasos_status) :: petasos_read_string
    end function
    function petasos_read_bytes(reader, bytes, len) bind(c)
      import
      type(c_ptr), value :: reader
      type(c_ptr), intent(out) :: bytes
      integer(c_size_t), intent(out) :: len
      integer(petasos_status) :: petasos_read_bytes
    end function
    function petasos_read_raw(reader, buffer, len) bind(c)
      import
      type(c_ptr), value :: reader
      type(c_ptr), value :: buffer
      integer(c_size_t), value :: len
      integer(petasos_status) :: petasos_read_raw
    end function
    function petasos_read_len(reader, len) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_size_t), intent(out) :: len
      integer(petasos_status) :: petasos_read_len
    end function
    function petasos_read_option(reader, is_some) bind(c)
      import
      type(c_ptr), value :: reader
      logical(c_bool), intent(out) :: is_some
      integer(petasos_status) :: petasos_read_option
    end function
    function petasos_read_variant(reader, index) bind(c)
      import
      type(c_ptr), value :: reader
      integer(c_int32_t), intent(out) :: index
      integer(petasos_status) :: petasos_read_variant
    end function
    function petasos_read_handle(reader, access, handle) bind(c)
      import
      type(c_ptr), value :: reader
      integer(petasos_access), value :: access
      type(c_ptr), intent(out) :: handle
      integer(petasos_status) :: petasos_read_handle
    end function
    function petasos_read_error(reader, status) bind(c)
      import
      type(c_ptr), value :: reader
      integer(petasos_status), intent(out) :: status
      integer(petasos_status) :: petasos_read_error
    end function
    function petasos_rpc_new(name, rpc) bind(c)
      import
      character(kind=c_char), intent(in) :: name(*)
      type(c_ptr), intent(out) :: rpc
      integer(petasos_status) :: petasos_rpc_new
    end function
    function petasos_rpc_set_version(rpc, version) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(c_int16_t), value :: version
      integer(petasos_status) :: petasos_rpc_set_version
    end function
    function petasos_rpc_set_service(rpc, id) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(c_int16_t), value :: id
      integer(petasos_status) :: petasos_rpc_set_service
    end function
    function petasos_rpc_set_max_calls(rpc, count) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(c_size_t), value :: count
      integer(petasos_status) :: petasos_rpc_set_max_calls
    end function
    function petasos_rpc_set_idempotent(rpc) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(petasos_status) :: petasos_rpc_set_idempotent
    end function
    function petasos_rpc_set_app_errors(rpc) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(petasos_status) :: petasos_rpc_set_app_errors
    end function
    function petasos_rpc_free(rpc) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(petasos_status) :: petasos_rpc_free
    end function
    function petasos_engine_peer(engine, addr, peer) bind(c)
      import
      type(c_ptr), value :: engine
      character(kind=c_char), intent(in) :: addr(*)
      type(c_ptr), intent(out) :: peer
      integer(petasos_status) :: petasos_engine_peer
    end function
    function petasos_engine_peer_from_file(engine, path, peer) bind(c)
      import
      type(c_ptr), value :: engine
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out) :: peer
      integer(petasos_status) :: petasos_engine_peer_from_file
    end function
    function petasos_engine_local_peer(engine, peer) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), intent(out) :: peer
      integer(petasos_status) :: petasos_engine_local_peer
    end function
    function petasos_peer_clone(peer, copy) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), intent(out) :: copy
      integer(petasos_status) :: petasos_peer_clone
    end function
    function petasos_peer_retrying(peer, copy) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), intent(out) :: copy
      integer(petasos_status) :: petasos_peer_retrying
    end function
    function petasos_peer_free(peer) bind(c)
      import
      type(c_ptr), value :: peer
      integer(petasos_status) :: petasos_peer_free
    end function
    function petasos_peer_ping(peer, timeout_ms) bind(c)
      import
      type(c_ptr), value :: peer
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_peer_ping
    end function
    function petasos_peer_call(peer, rpc, args, timeout_ms, reply) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: rpc
      type(c_ptr), value :: args
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), value :: reply
      integer(petasos_status) :: petasos_peer_call
    end function
    function petasos_peer_call_start(peer, rpc, args, timeout_ms, pending) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: rpc
      type(c_ptr), value :: args
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), intent(out) :: pending
      integer(petasos_status) :: petasos_peer_call_start
    end function
    function petasos_peer_notify(peer, rpc, args, timeout_ms) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: rpc
      type(c_ptr), value :: args
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_peer_notify
    end function
    function petasos_peer_notify_start(peer, rpc, args, timeout_ms, pending) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: rpc
      type(c_ptr), value :: args
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), intent(out) :: pending
      integer(petasos_status) :: petasos_peer_notify_start
    end function
    function petasos_pending_is_finished(pending, is_finished) bind(c)
      import
      type(c_ptr), value :: pending
      logical(c_bool), intent(out) :: is_finished
      integer(petasos_status) :: petasos_pending_is_finished
    end function
    function petasos_pending_wait(pending, reply) bind(c)
      import
      type(c_ptr), value :: pending
      type(c_ptr), value :: reply
      integer(petasos_status) :: petasos_pending_wait
    end function
    function petasos_pending_wait_any(engine, pendings, count, timeout_ms, index) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), intent(in) :: pendings(*)
      integer(c_size_t), value :: count
      integer(c_int64_t), value :: timeout_ms
      integer(c_size_t), intent(out) :: index
      integer(petasos_status) :: petasos_pending_wait_any
    end function
    function petasos_pending_cancel(pending) bind(c)
      import
      type(c_ptr), value :: pending
      integer(petasos_status) :: petasos_pending_cancel
    end function
    function petasos_engine_register(engine, rpc, handler, data) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), value :: rpc
      type(c_funptr), value :: handler
      type(c_ptr), value :: data
      integer(petasos_status) :: petasos_engine_register
    end function
    function petasos_engine_register_blocking(engine, rpc, handler, data) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), value :: rpc
      type(c_funptr), value :: handler
      type(c_ptr), value :: data
      integer(petasos_status) :: petasos_engine_register_blocking
    end function
    function petasos_engine_register_deferred(engine, rpc, handler, data) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), value :: rpc
      type(c_funptr), value :: handler
      type(c_ptr), value :: data
      integer(petasos_status) :: petasos_engine_register_deferred
    end function
    function petasos_engine_unregister(engine, rpc) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), value :: rpc
      integer(petasos_status) :: petasos_engine_unregister
    end function
    function petasos_call_peer(call, peer) bind(c)
      import
      type(c_ptr), value :: call
      type(c_ptr), intent(out) :: peer
      integer(petasos_status) :: petasos_call_peer
    end function
    function petasos_call_check(call) bind(c)
      import
      type(c_ptr), value :: call
      integer(petasos_status) :: petasos_call_check
    end function
    function petasos_call_remaining(call, remaining_ms) bind(c)
      import
      type(c_ptr), value :: call
      integer(c_int64_t), intent(out) :: remaining_ms
      integer(petasos_status) :: petasos_call_remaining
    end function
    function petasos_responder_send(responder, status, reply) bind(c)
      import
      type(c_ptr), value :: responder
      integer(petasos_status), value :: status
      type(c_ptr), value :: reply
      integer(petasos_status) :: petasos_responder_send
    end function
    function petasos_memory_new(bytes, len, memory) bind(c)
      import
      type(c_ptr), value :: bytes
      integer(c_size_t), value :: len
      type(c_ptr), intent(out) :: memory
      integer(petasos_status) :: petasos_memory_new
    end function
    function petasos_memory_new_strided(first, element_size, axes, counts, strides, memory) bind(c)
      import
      type(c_ptr), value :: first
      integer(c_size_t), value :: element_size
      integer(c_size_t), value :: axes
      integer(c_size_t), intent(in) :: counts(*)
      integer(c_ptrdiff_t), intent(in) :: strides(*)
      type(c_ptr), intent(out) :: memory
      integer(petasos_status) :: petasos_memory_new_strided
    end function
    function petasos_memory_data(memory, bytes, len) bind(c)
      import
      type(c_ptr), value :: memory
      type(c_ptr), intent(out) :: bytes
      integer(c_size_t), intent(out) :: len
      integer(petasos_status) :: petasos_memory_data
    end function
    function petasos_engine_expose(engine, memory, access, handle) bind(c)
      import
      type(c_ptr), value :: engine
      type(c_ptr), value :: memory
      integer(petasos_access), value :: access
      type(c_ptr), intent(out) :: handle
      integer(petasos_status) :: petasos_engine_expose
    end function
    function petasos_memory_reclaim(memory, timeout_ms) bind(c)
      import
      type(c_ptr), value :: memory
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_memory_reclaim
    end function
    function petasos_memory_free(memory) bind(c)
      import
      type(c_ptr), value :: memory
      integer(petasos_status) :: petasos_memory_free
    end function
    function petasos_engine_pool(engine, count, size, pool) bind(c)
      import
      type(c_ptr), value :: engine
      integer(c_size_t), value :: count
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: pool
      integer(petasos_status) :: petasos_engine_pool
    end function
    function petasos_pool_get(pool, timeout_ms, buffer) bind(c)
      import
      type(c_ptr), value :: pool
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), intent(out) :: buffer
      integer(petasos_status) :: petasos_pool_get
    end function
    function petasos_pool_try_get(pool, buffer) bind(c)
      import
      type(c_ptr), value :: pool
      type(c_ptr), intent(out) :: buffer
      integer(petasos_status) :: petasos_pool_try_get
    end function
    function petasos_pool_free(pool) bind(c)
      import
      type(c_ptr), value :: pool
      integer(petasos_status) :: petasos_pool_free
    end function
    function petasos_handle_len(handle, len) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int64_t), intent(out) :: len
      integer(petasos_status) :: petasos_handle_len
    end function
    function petasos_handle_slice(handle, offset, len, slice) bind(c)
      import
      type(c_ptr), value :: handle
      integer(c_int64_t), value :: offset
      integer(c_int64_t), value :: len
      type(c_ptr), intent(out) :: slice
      integer(petasos_status) :: petasos_handle_slice
    end function
    function petasos_handle_free(handle) bind(c)
      import
      type(c_ptr), value :: handle
      integer(petasos_status) :: petasos_handle_free
    end function
    function petasos_peer_pull(peer, from, from_offset, into, into_offset, len, timeout_ms) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: from
      integer(c_int64_t), value :: from_offset
      type(c_ptr), value :: into
      integer(c_int64_t), value :: into_offset
      integer(c_int64_t), value :: len
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_peer_pull
    end function
    function petasos_peer_pull_start(peer, from, from_offset, into, into_offset, len, timeout_ms, pending) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: from
      integer(c_int64_t), value :: from_offset
      type(c_ptr), value :: into
      integer(c_int64_t), value :: into_offset
      integer(c_int64_t), value :: len
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), intent(out) :: pending
      integer(petasos_status) :: petasos_peer_pull_start
    end function
    function petasos_peer_push(peer, from, from_offset, into, into_offset, len, timeout_ms) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: from
      integer(c_int64_t), value :: from_offset
      type(c_ptr), value :: into
      integer(c_int64_t), value :: into_offset
      integer(c_int64_t), value :: len
      integer(c_int64_t), value :: timeout_ms
      integer(petasos_status) :: petasos_peer_push
    end function
    function petasos_peer_push_start(peer, from, from_offset, into, into_offset, len, timeout_ms, pending) bind(c)
      import
      type(c_ptr), value :: peer
      type(c_ptr), value :: from
      integer(c_int64_t), value :: from_offset
      type(c_ptr), value :: into
      integer(c_int64_t), value :: into_offset
      integer(c_int64_t), value :: len
      integer(c_int64_t), value :: timeout_ms
      type(c_ptr), intent(out) :: pending
      integer(petasos_status) :: petasos_peer_push_start
    end function
    function petasos_rpc_set_dialect(rpc, dialect, id) bind(c)
      import
      type(c_ptr), value :: rpc
      integer(petasos_dialect), value :: dialect
      integer(c_int64_t), value :: id
      integer(petasos_status) :: petasos_rpc_set_dialect
    end function
    function petasos_mercury_from_text(spelling, buffer, size) bind(c)
      import
      character(kind=c_char), intent(in) :: spelling(*)
      character(kind=c_char), intent(out) :: buffer(*)
      integer(c_size_t), value :: size
      integer(petasos_status) :: petasos_mercury_from_text
    end function
    function petasos_mercury_to_text(addr, buffer, size) bind(c)
      import
      character(kind=c_char), intent(in) :: addr(*)
      character(kind=c_char), intent(out) :: buffer(*)
      integer(c_size_t), value :: size
      integer(petasos_status) :: petasos_mercury_to_text
    end function
  end interface

contains

  ! The text without its trailing blanks, and with a zero.
  pure function petasos_c_string(text) result(terminated)
    character(*), intent(in) :: text
    character(len_trim(text) + 1, c_char) :: terminated
    terminated = trim(text)//c_null_char
  end function

  ! A copy of the text at a pointer, up to its zero. That of a null pointer is empty.
  function petasos_f_string(start) result(text)
    type(c_ptr), intent(in) :: start
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    interface
      function strlen(start) bind(c)
        import
        type(c_ptr), value :: start
        integer(c_size_t) :: strlen
      end function
    end interface
    text = ""
    if (.not. c_associated(start)) return
    call c_f_pointer(start, letters, [strlen(start)])
    text = transfer(letters, repeat(" ", size(letters)))
  end function

end module
