! Checkpoints the interior of a field, straight from where it lies, and restores it. To be one program
! it has the server too, which keeps the checkpoint in memory.

module checkpoint_server
  use, intrinsic :: iso_c_binding
  use petasos
  implicit none

  integer(c_int64_t), parameter :: most = 2_c_int64_t**24

  ! Only one call uses these at a time, as the one client waits for each.
  integer(c_int8_t), allocatable, target :: kept(:)
  integer(c_int32_t) :: kept_step

contains

  ! In Rust this is an Rpc<(i32, RemoteRead), ()>.
  function save_state(served, args, reply, unused) result(status) bind(c)
    type(c_ptr), value :: served, args, reply, unused
    integer(petasos_status) :: status
    type(c_ptr) :: theirs
    integer(c_int64_t) :: length

    status = petasos_read_i32(args, kept_step)
    status = petasos_read_handle(args, PETASOS_READ, theirs)
    status = petasos_reader_finish(args)
    if (status == PETASOS_OK) status = petasos_handle_len(theirs, length)
    if (status /= PETASOS_OK) return
    if (length < 1 .or. length > most) then
      status = petasos_fail(PETASOS_TOO_LARGE, petasos_c_string("a state has 1 byte to 16 MiB"))
      return
    end if
    if (allocated(kept)) deallocate (kept)
    allocate (kept(length))
    status = move(served, theirs, inward=.true.)
  end function

  ! And this an Rpc<RemoteWrite, i32>.
  function load_state(served, args, reply, unused) result(status) bind(c)
    type(c_ptr), value :: served, args, reply, unused
    integer(petasos_status) :: status
    type(c_ptr) :: theirs

    status = petasos_read_handle(args, PETASOS_WRITE, theirs)
    if (status == PETASOS_OK .and. .not. allocated(kept)) then
      status = petasos_fail(PETASOS_OTHER, petasos_c_string("there is no checkpoint"))
    end if
    if (status == PETASOS_OK) status = move(served, theirs, inward=.false.)
    if (status == PETASOS_OK) status = petasos_write_i32(reply, kept_step)
  end function

  function move(served, theirs, inward) result(status)
    type(c_ptr), intent(in) :: served, theirs
    logical, intent(in) :: inward
    integer(petasos_status) :: status
    integer(c_int64_t), parameter :: start = 0
    integer(c_int64_t) :: length
    type(c_ptr) :: caller, ours

    length = size(kept, kind=c_int64_t)
    call check(petasos_call_peer(served, caller))
    call check(petasos_memory_new(c_loc(kept), size(kept, kind=c_size_t), ours))
    if (inward) then
      status = petasos_peer_pull(caller, theirs, start, ours, start, length, PETASOS_DEFAULT_TIMEOUT)
    else
      status = petasos_peer_push(caller, ours, start, theirs, start, length, PETASOS_DEFAULT_TIMEOUT)
    end if
    ! After a failed transfer too, this returns only when nothing can touch the array.
    call check(petasos_memory_free(ours))
    if (inward .and. status /= PETASOS_OK) deallocate (kept)
  end function

  subroutine check(status)
    integer(petasos_status), intent(in) :: status
    if (status /= PETASOS_OK) error stop petasos_f_string(petasos_error_text())
  end subroutine

end module

program checkpoint
  use, intrinsic :: iso_c_binding
  use checkpoint_server
  use petasos
  implicit none

  integer, parameter :: nx = 300, ny = 200
  integer(c_int32_t), parameter :: step = 42
  ! It has a halo of one cell. Petasos reads and writes it during calls that do not name it.
  real(c_double), allocatable, target, volatile :: field(:, :)
  real(c_double), allocatable :: expected(:, :)
  type(c_ptr) :: server, client, addr, peer, saving, loading, args, reply, interior, handle, pending
  integer(c_size_t) :: cell
  integer(c_int32_t) :: restored
  real(c_double) :: total
  integer :: i

  call check(petasos_rpc_new(petasos_c_string("checkpoint.save"), saving))
  call check(petasos_rpc_new(petasos_c_string("checkpoint.load"), loading))
  call check(petasos_engine_new(petasos_c_string("shm://"), server))
  call check(petasos_engine_register_blocking(server, saving, c_funloc(save_state), c_null_ptr))
  call check(petasos_engine_register_blocking(server, loading, c_funloc(load_state), c_null_ptr))
  call check(petasos_engine_addr(server, addr))

  call check(petasos_engine_new(engine=client))
  call check(petasos_engine_peer(client, petasos_c_string(petasos_f_string(addr)), peer))
  call check(petasos_writer_new(args))
  call check(petasos_reader_new(reply))

  allocate (field(0:nx + 1, 0:ny + 1), expected(0:nx + 1, 0:ny + 1))
  field(:, :) = reshape([(real(i, c_double), i=1, size(field))], shape(field))
  expected(:, :) = -1
  expected(1:nx, 1:ny) = field(1:nx, 1:ny)

  ! The last axis varies fastest, so Fortran's are listed in reverse.
  cell = c_sizeof(total)
  call check(petasos_memory_new_strided(c_loc(field(1, 1)), cell, 2_c_size_t, &
                                        [integer(c_size_t) :: ny, nx], &
                                        [integer(c_ptrdiff_t) :: (nx + 2)*cell, cell], interior))

  call check(petasos_engine_expose(client, interior, PETASOS_READ, handle))
  call check(petasos_write_i32(args, step))
  call check(petasos_write_handle(args, handle))
  call check(petasos_peer_call_start(peer, saving, args, PETASOS_DEFAULT_TIMEOUT, pending))
  total = sum(field(1:nx, 1:ny)) ! The server pulls meanwhile.
  call check(petasos_pending_wait(pending, c_null_ptr))
  call check(petasos_memory_reclaim(interior, PETASOS_DEFAULT_TIMEOUT))

  field(:, :) = -1

  call check(petasos_engine_expose(client, interior, PETASOS_WRITE, handle))
  call check(petasos_writer_clear(args))
  call check(petasos_write_handle(args, handle))
  call check(petasos_peer_call(peer, loading, args, PETASOS_DEFAULT_TIMEOUT, reply))
  call check(petasos_memory_reclaim(interior, PETASOS_DEFAULT_TIMEOUT))
  call check(petasos_read_i32(reply, restored))

  if (restored /= step .or. any(abs(field - expected) > 0)) error stop "the field is not restored"
  print '(a, i0, a, f0.1)', "restored step ", restored, ", whose sum is ", total

  call check(petasos_memory_free(interior))
  call check(petasos_reader_free(reply))
  call check(petasos_writer_free(args))
  call check(petasos_peer_free(peer))
  call check(petasos_rpc_free(loading))
  call check(petasos_rpc_free(saving))
  call check(petasos_engine_free(client))
  call check(petasos_engine_free(server))
  deallocate (field, expected, kept)
end program
