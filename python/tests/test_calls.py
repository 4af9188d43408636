"""Blocking calls, plain handlers, errors, deadlines and the end of an engine."""

import gc
import math
import os
import pickle
import queue
import re
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import petasos
import pytest
from petasos import Engine, Rpc

ECHO = Rpc("test.echo")
OTHER = Rpc("test.other")

ERROR_SOURCE = (Path(__file__).parents[2] / "na/src/error.rs").read_text()
KINDS = re.findall(r"^    (\w+) = \d+,$", ERROR_SOURCE, re.MULTILINE)


def echo(call, args):
    return args


def raising(error):
    def handler(call, args):
        raise error

    return handler


def test_calls_from_many_threads_each_get_their_own_reply(server, peer):
    server.register(ECHO, echo)
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda number: peer.call(ECHO, number).wait(), range(2000))
    assert list(replies) == list(range(2000))


def test_calls_that_are_started_together_run_together(server, peer):
    everyone = threading.Barrier(4, timeout=30)
    server.register(ECHO, lambda call, args: everyone.wait())
    calls = [peer.call(ECHO) for _ in range(4)]
    assert sorted(call.wait() for call in calls) == [0, 1, 2, 3]


def test_result_is_taken_once(engine):
    go = threading.Event()
    engine.register(ECHO, lambda call, args: go.wait(30))
    call = engine.local_peer().call(ECHO)
    assert not call.is_finished()
    go.set()
    while not call.is_finished():
        os.sched_yield()
    assert call.wait() is True
    assert call.is_finished()
    with pytest.raises(petasos.InvalidInput, match="already taken"):
        call.wait()


def test_each_kind_in_rust_has_a_class_that_survives_a_call_and_a_pickle(engine):
    assert len(KINDS) >= 24
    engine.register(ECHO, lambda call, kind: raising(getattr(petasos, kind)("why"))(call, None))
    for kind in KINDS:
        with pytest.raises(petasos.Error) as caught:
            engine.local_peer().call(ECHO, kind).wait()
        for error in [caught.value, pickle.loads(pickle.dumps(caught.value))]:
            assert (type(error).__name__, str(error), error.may_have_run) == (kind, "why", True)


def test_subclass_of_an_error_arrives_as_its_kind(engine):
    class Full(petasos.Exhausted):
        pass

    engine.register(ECHO, raising(Full("no room")))
    with pytest.raises(petasos.Exhausted, match="no room"):
        engine.local_peer().call(ECHO).wait()


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit("lost"), OSError("lost \udc80")])
def test_uncaught_exception_is_logged_and_fails_its_call_alone(server, peer, caplog, capfd, error):
    server.register(OTHER, raising(error))
    server.register(ECHO, echo)
    with pytest.raises(petasos.HandlerFailed, match=f"{type(error).__name__}: '?lost") as caught:
        peer.call(OTHER).wait()
    assert caught.value.may_have_run
    assert [record.exc_info[1] for record in caplog.records] == [error]
    assert peer.call(ECHO, 1).wait() == 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("rpc", [ECHO, Rpc("test.echo", args=None, reply=None, error=list[int])])
def test_application_error_carries_its_value(engine, rpc):
    engine.register(rpc, raising(petasos.AppError([4, 2])))
    with pytest.raises(petasos.AppError) as caught:
        engine.local_peer().call(rpc).wait()
    assert caught.value.value == [4, 2]


def test_error_that_the_declared_type_cannot_hold_fails_the_call(engine):
    rpc = Rpc("test.echo", args=bool, reply=None, error=int)
    errors = {False: petasos.Io("disk"), True: petasos.AppError("text")}
    engine.register(rpc, lambda call, which: raising(errors[which])(call, None))
    for which, text in [(False, "Io: disk"), (True, "str is not an i64")]:
        with pytest.raises(petasos.HandlerFailed, match=text):
            engine.local_peer().call(rpc, which).wait()


def test_call_that_finds_no_handler_did_not_run(server, peer):
    server.register(ECHO, echo)
    for rpc, kind in [
        (OTHER, petasos.UnknownRpc),
        (Rpc("test.echo", service=3), petasos.UnknownRpc),
        (Rpc("test.echo", version=2), petasos.VersionMismatch),
    ]:
        with pytest.raises(kind) as caught:
            peer.call(rpc).wait()
        assert not caught.value.may_have_run
    with pytest.raises(petasos.AlreadyExists):
        server.register(ECHO, echo)
    server.unregister(ECHO)
    with pytest.raises(petasos.UnknownRpc):
        peer.call(ECHO).wait()


def test_call_times_out_as_a_builtin_timeout_does(server, peer):
    server.register(ECHO, lambda call, args: call.cancelled().wait())
    with pytest.raises(TimeoutError) as caught:
        peer.call(ECHO, timeout=0.05).wait()
    assert isinstance(caught.value, petasos.TimedOut)


def test_nested_call_inherits_the_deadline_unless_it_is_detached(server, peer):
    inner = server.local_peer()
    server.register(OTHER, lambda call, args: call.remaining())
    server.register(ECHO, lambda call, it: inner.call(OTHER, timeout=500, detach=it).wait())
    assert peer.call(ECHO, False, timeout=100).wait() <= 100
    assert peer.call(ECHO, True, timeout=100).wait() > 400
    assert peer.call(OTHER, timeout=math.inf).wait() > 80_000


@pytest.mark.parametrize("how", ["drop", "cancel", "cancel while a thread waits"])
def test_handler_sees_its_call_given_up(server, peer, how):
    events = queue.Queue()

    def handler(call, args):
        events.put("started")
        call.cancelled().wait()
        with pytest.raises(petasos.Cancelled):
            call.check()
        events.put("cancelled")

    server.register(ECHO, handler)
    call = peer.call(ECHO, timeout=500)
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(call.wait) if "thread" in how else None
        assert events.get(timeout=30) == "started"
        if how == "drop":
            del call
        else:
            call.cancel()
            with pytest.raises(petasos.Cancelled):
                waiter.result() if waiter else call.wait()
    assert events.get(timeout=30) == "cancelled"


def test_handler_knows_its_caller_and_calls_it_back(server, client, peer):
    client.register(OTHER, lambda call, number: number + 1)
    server.register(ECHO, lambda call, it: [call.peer.call(OTHER, it).wait(), *call.caller])
    reply, addr, transport, uid, pid = peer.call(ECHO, 1).wait()
    assert (reply, addr, transport) == (2, "", server.addr.split(":")[0])
    assert (uid, pid) == ((os.geteuid(), os.getpid()) if transport == "shm" else (None, None))


def test_one_way_call_is_sent_although_it_and_its_engine_are_dropped(server):
    received = queue.Queue()
    server.register(ECHO, lambda call, args: received.put(args))
    Engine().peer(server.addr).notify(ECHO, "note")
    assert received.get(timeout=30) == "note"


def test_worker_keeps_its_thread_local_data():
    local = threading.local()

    def count(call, args):
        local.count = getattr(local, "count", 0) + 1
        return local.count

    with Engine(config={"workers": 1}) as engine:
        engine.register(ECHO, count)
        assert [engine.local_peer().call(ECHO).wait() for _ in range(3)] == [1, 2, 3]


def test_client_follows_the_address_file_of_a_server_that_starts_later(client, tmp_path):
    path = tmp_path / "server.addr"
    addr, reply = client.read_addr_file(path), client.peer_from_file(path).retrying().call(ECHO, 7)
    with Engine(listen="tcp://") as server:
        server.register(ECHO, echo)
        server.write_addr_file(path)
        assert (addr.wait(), reply.wait()) == (server.addr, 7)
    with pytest.raises(ConnectionError):
        client.peer(server.addr).ping().wait()


def test_shutdown_lets_accepted_calls_finish(server, peer):
    def stop(call, args):
        call.engine.shutdown(30)
        return call.engine is server

    server.register(ECHO, stop)
    assert peer.call(ECHO).wait() is True
    server.closed().wait()
    with pytest.raises(petasos.ShutDown):
        server.local_peer().ping().wait()


def test_closing_joins_the_threads_and_lets_go_of_the_handlers():
    def handler(call, args):
        return args

    def threads():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    before, watched = threads(), weakref.ref(handler)
    with Engine(listen="tcp://") as engine:
        engine.register(ECHO, handler)
        peer = engine.local_peer()
        assert peer.call(ECHO, 1).wait() == 1
        assert len(threads() - before) == 9
    del handler
    gc.collect()
    assert watched() is None
    # The kernel lists a thread for a moment after it has been joined.
    while threads() - before:
        os.sched_yield()
    with pytest.raises(petasos.ShutDown):
        peer.call(ECHO).wait()


def test_statistics_count_calls_and_errors(engine):
    engine.register(ECHO, lambda call, it: it or raising(petasos.Other("no"))(call, it))
    engine.local_peer().call(ECHO, 1).wait()
    with pytest.raises(petasos.Other):
        engine.local_peer().call(ECHO, 0).wait()
    [rpc] = engine.stats()["rpcs"]
    assert (rpc["name"], rpc["calls"], rpc["errors"]) == ("test.echo", 2, 1)
    assert 0 < rpc["mean"] < 60


def test_settings_apply(server):
    server.register(ECHO, lambda call, args: call.remaining())
    with Engine(config={"limits": {"timeout": "500s"}}) as client:
        assert 400 < client.peer(server.addr).call(ECHO).wait() <= 500


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda it: Engine(config={"wrokers": 1}), petasos.InvalidInput, "unknown field `wrokers`"),
        (lambda it: Engine(config={"workers": 0}), petasos.InvalidInput, "workers must be"),
        (lambda it: Engine(config={"spin": object()}), petasos.InvalidInput, "config"),
        (lambda it: Engine(listen="nonsense"), petasos.InvalidInput, "nonsense"),
        (lambda it: it.peer("nonsense"), petasos.InvalidInput, "nonsense"),
        (lambda it: it.pool(-1, 1), petasos.InvalidInput, "pool of -1"),
        (lambda it: it.pool(0, 1), petasos.InvalidInput, "empty"),
        (lambda it: it.shutdown(math.nan), petasos.InvalidInput, "NaN"),
        (lambda it: it.write_addr_file("unused"), petasos.InvalidInput, "does not listen"),
        (lambda it: it.local_peer().call(ECHO, timeout=-1), petasos.InvalidInput, "not -1"),
        (lambda it: it.local_peer().call("test.echo"), TypeError, "petasos.Rpc"),
        (lambda it: it.register(ECHO, 3), TypeError, "a handler is a function"),
        (lambda it: Rpc("a", version=1 << 16), petasos.InvalidInput, "65535"),
        (lambda it: Rpc("a", max_calls=0), petasos.InvalidInput, "max_calls"),
    ],
)
def test_mistake_is_named_at_once(engine, mistake, kind, text):
    with pytest.raises(kind, match=text):
        mistake(engine)
