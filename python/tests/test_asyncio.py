"""Awaiting operations, and async handlers."""

import asyncio
import functools
import os
from pathlib import Path

import petasos
import pytest
from petasos import Engine, RemoteRead, Rpc

ECHO = Rpc("test.echo")
OTHER = Rpc("test.other")


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def echo(call, args):
    return args


@in_a_loop
async def test_handlers_and_calls_share_one_loop(server, peer):
    everyone = asyncio.Barrier(200)

    async def meet(call, number):
        await everyone.wait()
        return -number

    server.register(ECHO, meet)
    replies = await asyncio.gather(*(peer.call(ECHO, number) for number in range(200)))
    assert replies == [-number for number in range(200)]


@in_a_loop
async def test_object_with_an_async_call_method_is_an_async_handler(engine):
    class Handler:
        async def __call__(self, call, args):
            return args

    engine.register(ECHO, Handler())
    engine.register(OTHER, functools.partial(echo))
    assert [await engine.local_peer().call(rpc, 1) for rpc in [ECHO, OTHER]] == [1, 1]


@in_a_loop
async def test_exceptions_of_an_async_handler_reach_its_caller(engine, caplog):
    errors = [petasos.Io("disk"), petasos.AppError(3), KeyError("key"), asyncio.CancelledError()]

    async def fail(call, index):
        raise errors[index]

    engine.register(ECHO, fail)
    kinds = [petasos.Io, petasos.AppError, petasos.HandlerFailed, petasos.HandlerFailed]
    for index, (kind, text) in enumerate(zip(kinds, ["disk", "3", "key", "Cancel"], strict=True)):
        with pytest.raises(kind, match=text):
            await engine.local_peer().call(ECHO, index)
    assert [record.exc_info[1] for record in caplog.records] == [errors[2]]


@in_a_loop
async def test_cancelling_a_task_cancels_its_call_and_the_calls_nested_in_that(server, peer):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def inner(call, args):
        started.set()
        await call.cancelled()
        cancelled.set()

    async def outer(call, args):
        await server.local_peer().call(OTHER)

    server.register(OTHER, inner)
    server.register(ECHO, outer)
    call = peer.call(ECHO, timeout=500)
    task = asyncio.ensure_future(call)
    await started.wait()
    task.cancel()
    await cancelled.wait()
    assert call.is_finished()


@in_a_loop
async def test_cancelling_an_operation_wakes_the_task_that_awaits_it(engine):
    closed = engine.closed()
    task = asyncio.ensure_future(closed)
    await asyncio.sleep(0)
    assert not closed.is_finished()
    closed.cancel()
    with pytest.raises(petasos.Cancelled):
        await task


@in_a_loop
async def test_tasks_of_a_handler_inherit_its_deadline_until_it_ends(engine):
    peer, answered, tasks = engine.local_peer(), asyncio.Event(), []

    async def remaining(**options):
        return await peer.call(OTHER, timeout=500, **options)

    async def later():
        await answered.wait()
        return await remaining()

    async def outer(call, args):
        tasks.append(asyncio.create_task(later()))
        return await asyncio.gather(remaining(), remaining(detach=True))

    engine.register(OTHER, lambda call, args: call.remaining())
    engine.register(ECHO, outer)
    nested, detached = await peer.call(ECHO, timeout=100)
    answered.set()
    assert nested <= 100 < 400 < min(detached, await tasks[0])


@in_a_loop
async def test_blocking_wait_is_refused_in_an_async_handler_but_not_in_its_threads(engine):
    peer = engine.local_peer()

    async def handler(call, args):
        with pytest.raises(petasos.WrongContext, match="use await"):
            peer.call(OTHER, 1).wait()
        with engine.expose_read(b"reclaiming blocks only for a moment"):
            return await asyncio.to_thread(lambda: peer.call(OTHER, 2).wait())

    engine.register(OTHER, echo)
    engine.register(ECHO, handler)
    assert await peer.call(ECHO) == 2


@in_a_loop
async def test_transfers_and_context_managers_are_async_too():
    read, data = Rpc("test.read", args=RemoteRead, reply=bytes), os.urandom(300_000)
    async with Engine(listen="shm://") as server, Engine() as client:
        pool = server.pool(2, 1 << 16)

        async def handler(call, source):
            with await pool.get() as buffer:
                head = bytes((await call.pull(source[:10], buffer))[:10])
            return head + b"".join([bytes(it) async for it in call.pull_chunks(source[10:], pool)])

        server.register(read, handler)
        async with client.expose_read(data) as exposed:
            assert await client.peer(server.addr).call(read, exposed.handle) == data
        with pytest.raises(petasos.InvalidInput, match="reclaimed already"):
            exposed.reclaim()
    with pytest.raises(petasos.ShutDown):
        await client.local_peer().ping()


def test_async_handler_needs_a_running_loop(engine):
    with pytest.raises(petasos.WrongContext, match="event loop"):
        engine.register(ECHO, echo)


def test_loop_that_has_closed_leaves_nothing_open_and_its_handlers_fail_at_once(engine):
    async def serve():
        engine.register(ECHO, echo)
        assert await engine.local_peer().call(ECHO, 1) == 1

    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    asyncio.run(serve())
    with pytest.raises(petasos.HandlerFailed, match="event loop of the handler has closed"):
        engine.local_peer().call(ECHO).wait()
    assert len(list(Path("/proc/self/fd").iterdir())) == descriptors
