"""Exposing Python's buffers, transfers and pools."""

import array
import ctypes
import gc
import mmap
import os
import queue
import threading
import weakref

import numpy as np
import petasos
import pytest
from petasos import Engine, RemoteRead, RemoteReadWrite, RemoteWrite, Rpc

READ = Rpc("test.read", args=RemoteRead, reply=bytes)
WRITE = Rpc("test.write", args=tuple[bytes, RemoteWrite], reply=None)
UNTYPED = Rpc("test.untyped")

VIEWS = {
    "whole": lambda it: it,
    "every other": lambda it: it[::2, ::2, ::2],
    "block": lambda it: it[1:-1, 2:-2, 3:-3],
    "long runs": lambda it: it[::3],
    "reversed": lambda it: it[::-1, :, ::-1],
    "transposed": lambda it: it.T,
    "one item": lambda it: it[1, 2, 3, ...],
    "empty": lambda it: it[:0],
}


@pytest.fixture
def peer(server, peer):
    def write(call, args):
        call.push(*args).wait()

    server.register(READ, lambda call, data: call.pull(data, bytearray(len(data))).wait())
    server.register(WRITE, write)
    return peer


def cube():
    return np.arange(20 * 50 * 60, dtype=np.float64).reshape(20, 50, 60)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_view_is_pulled_from_and_pushed_into_in_order(client, peer, view):
    source, target, expected = view(cube()), np.zeros_like(cube()), np.zeros_like(cube())
    with client.expose_read(source) as exposed:
        assert len(exposed.handle) == source.nbytes
        assert peer.call(READ, exposed.handle).wait() == source.tobytes()
    with client.expose_write(view(target)) as exposed:
        peer.call(WRITE, (source.tobytes(), exposed.handle)).wait()
    view(expected)[...] = source
    assert np.array_equal(target, expected)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_view_is_pulled_into_and_pushed_from_in_order(server, peer, view):
    source, target, expected = view(cube()), np.zeros_like(cube()), np.zeros_like(cube())
    with server.expose_read_write(bytearray(source.nbytes)) as exposed:
        assert peer.push(source, exposed.handle.writer()).wait() is source
        peer.pull(exposed.handle.reader(), view(target)).wait()
        assert exposed.reclaim().wait() == source.tobytes()
    view(expected)[...] = source
    assert np.array_equal(target, expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: b"abc",
        lambda: array.array("i", range(9)),
        lambda: memoryview(b"abcdef")[::-2],
        lambda: (ctypes.c_int * 3 * 2)((1, 2, 3), (4, 5, 6)),
        lambda: mmap.mmap(-1, 5000),
        lambda: np.broadcast_to(np.arange(3), (4, 3)),
        lambda: np.ones(3, dtype=[("O", "u1"), ("Other", "f8")]),
    ],
)
def test_any_buffer_can_be_read(client, peer, make):
    buffer = make()
    with client.expose_read(buffer) as exposed:
        assert peer.call(READ, exposed.handle).wait() == bytes(buffer)


def test_exposure_is_the_memory_itself_and_no_copy(client, peer):
    memory = bytearray(100_000)
    with client.expose_read(memory) as exposed:
        memory[-1] = 7
        assert peer.call(READ, exposed.handle[-2:]).wait() == b"\0\7"


def test_small_buffer_travels_inside_its_call_in_either_encoding(server, client, peer):
    started, reclaimed = threading.Barrier(2, timeout=30), threading.Barrier(2, timeout=30)

    def read_late(call, data):
        started.wait()
        reclaimed.wait()
        return call.pull(data, bytearray(len(data))).wait()

    server.register(Rpc("test.late", args=RemoteRead, reply=bytes), read_late)
    for named in [False, True]:
        with client.expose_read(b"small") as exposed:
            late = Rpc("test.late", args=RemoteRead, reply=bytes, named=named)
            call = peer.call(late, exposed.handle)
            started.wait()
        reclaimed.wait()
        assert call.wait() == b"small"


@pytest.mark.parametrize("end", ["reclaim", "drop", "close"])
def test_exposed_object_lives_and_keeps_its_size_until_the_end(client, peer, end):
    memory = array.array("B", bytes(100_000))
    exposed, watched = client.expose_read(memory), weakref.ref(memory)
    with pytest.raises(BufferError):
        memory.append(1)
    del memory
    gc.collect()
    assert peer.call(READ, exposed.handle).wait() == bytes(100_000)
    handle, memory = exposed.handle, watched()
    if end == "close":
        client.close()
    elif end == "reclaim":
        assert exposed.reclaim().wait() is memory
    del exposed
    if end != "close":
        with pytest.raises(petasos.Revoked):
            peer.call(READ, handle).wait()
    memory.append(1)
    del memory
    assert watched() is None


def test_exposed_numpy_array_cannot_be_resized(client):
    values = np.zeros(10)
    with client.expose_write(values), pytest.raises(ValueError, match="cannot resize"):
        values.resize(20)
    values.resize(20)


def test_exposure_may_outlast_its_engine():
    memory = bytearray(10)
    with Engine() as engine, engine.expose_write(memory):
        engine.close()
    memory.append(1)
    assert len(memory) == 11


def test_push_that_comes_after_its_call_was_given_up_changes_nothing(server, client, peer):
    reclaimed, errors, memory = threading.Event(), queue.Queue(), bytearray(1 << 20)

    def late(call, into):
        errors.put(None)
        reclaimed.wait(30)
        try:
            call.push(b"x" * len(memory), RemoteWrite(into), detach=True).wait()
        except petasos.Error as error:
            errors.put(error)

    server.register(UNTYPED, late)
    with client.expose_write(memory) as exposed:
        call = peer.call(UNTYPED, exposed.handle)
        errors.get(timeout=30)
        call.cancel()
    reclaimed.set()
    assert isinstance(errors.get(timeout=30), petasos.Revoked)
    assert not any(memory)


def test_undeclared_handle_arrives_as_bytes_that_make_a_handle(server, client, peer):
    def double(call, args):
        with pytest.raises(TypeError, match=r"pass them to RemoteRead\(\)"):
            call.pull(args["both"], bytearray(8))
        with pytest.raises(petasos.InvalidInput, match="not one for Read"):
            RemoteRead(args["both"])
        both = RemoteReadWrite(args["both"])
        call.push(2 * call.pull(both.reader(), np.empty(3)).wait(), both.writer()).wait()

    server.register(UNTYPED, double)
    values = np.array([1.0, 2.0, 3.0])
    with client.expose_read_write(values) as exposed:
        peer.call(UNTYPED, {"both": exposed.handle}).wait()
    assert values.tolist() == [2, 4, 6]


def test_handle_is_sliced_as_a_sequence_is(client, peer):
    with client.expose_read(b"abcdef") as exposed:
        for part in [slice(2, 4), slice(-2, None), slice(4, 99), slice(5, 1)]:
            assert peer.call(READ, exposed.handle[part]).wait() == b"abcdef"[part]
        with pytest.raises(petasos.InvalidInput, match="step"):
            exposed.handle[::2]


def overlapping():
    return np.lib.stride_tricks.as_strided(np.zeros(4), (2, 2), (8, 8))


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda it, _: it.expose_read("text"), TypeError, "bytes-like"),
        (lambda it, _: it.expose_write(b"abc"), petasos.InvalidInput, "read-only"),
        (lambda it, _: it.expose_read_write(b"abc"), petasos.InvalidInput, "read-only"),
        (lambda it, _: it.expose_write(overlapping()), petasos.InvalidInput, "overlap"),
        (lambda it, _: it.expose_write(np.array([None])), petasos.InvalidInput, "Python objects"),
        (lambda it, _: it.expose_read(np.zeros(1, "u1,O")), petasos.InvalidInput, "Python objects"),
        (lambda _, pull: pull(bytes(16)), petasos.InvalidInput, "read-only"),
        (lambda _, pull: pull(bytearray(11)), petasos.OutOfRange, "11"),
        (lambda _, pull: pull(np.zeros(2)), petasos.InvalidInput, "whole items"),
        (lambda _, pull: pull(np.zeros(26, "u1")[::2]), petasos.InvalidInput, "has 13"),
    ],
)
def test_unsuitable_buffer_is_refused(engine, mistake, kind, text):
    with engine.expose_read(bytes(12)) as exposed, pytest.raises(kind, match=text):
        mistake(engine, lambda into: engine.local_peer().pull(exposed.handle, into).wait())


def test_pool_buffer_goes_back_with_its_last_view(engine):
    pool = engine.pool(1, 4096)
    assert (pool.count, pool.buffer_size, pool.available) == (1, 4096, 1)
    with engine.expose_read(b"\1\2\3") as exposed, pool.get().wait() as buffer:
        values = np.frombuffer(engine.local_peer().pull(exposed.handle, buffer).wait(), "u1")
    second = pool.get(timeout=0.05)
    with pytest.raises(petasos.TimedOut):
        second.wait()
    assert values[:3].tolist() == [1, 2, 3]
    del values
    assert pool.available == 1


def test_pool_buffer_outlasts_its_pool_and_its_engine():
    with Engine() as engine:
        buffer = engine.pool(1, 1 << 20).get().wait()
    gc.collect()
    buffer[:] = b"x" * (1 << 20)
    assert buffer[-1] == ord("x")


def test_buffer_of_a_failed_transfer_goes_back_while_python_is_idle(server, client, peer):
    pool = client.pool(1, 1 << 20)
    with server.expose_read(bytes(1 << 20)) as exposed:
        handle = exposed.handle
    buffer = pool.get().wait()
    failing, waiting = peer.pull(handle, buffer), pool.get(timeout=20)
    buffer.release()
    # On the main thread a wait takes the GIL now and then.
    taken = queue.Queue()
    threading.Thread(target=lambda: taken.put(waiting.wait())).start()
    assert len(taken.get(timeout=30)) == 1 << 20
    with pytest.raises(petasos.Revoked):
        failing.wait()


def test_stream_of_any_size_passes_through_one_buffer(server, peer, client):
    pool, data = client.pool(1, 4096), os.urandom(100_001)
    with server.expose_read(data) as exposed:
        assert b"".join(map(bytes, peer.pull_chunks(exposed.handle, pool))) == data
        assert pool.available == 1
        kept = list(peer.pull_chunks(exposed.handle, pool))
        with pytest.raises(ValueError, match="released"):
            bytes(kept[0])
    with pytest.raises(petasos.Revoked):
        list(peer.pull_chunks(exposed.handle, pool))
