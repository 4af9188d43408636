"""Signals, forks and the interpreter's exit, each in a process of its own."""

import queue

import pytest
from petasos import Rpc


@pytest.mark.parametrize(
    "wait",
    [
        "peer.call(HANG, timeout=500).wait()",
        "asyncio.run(awaiting())",
    ],
)
def test_ctrl_c_ends_a_wait_and_cancels_its_call(run_python, wait):
    program = f"""
        import asyncio, os, signal, threading
        from petasos import Engine, Rpc

        signal.signal(signal.SIGINT, signal.default_int_handler)
        HANG, cancelled = Rpc("hang"), threading.Event()

        def hang(call, args):
            os.kill(os.getpid(), signal.SIGINT)
            call.cancelled().wait()
            cancelled.set()

        async def awaiting():
            await peer.call(HANG, timeout=500)

        with Engine(listen="tcp://") as server, Engine() as client:
            server.register(HANG, hang)
            peer = client.peer(server.addr)
            try:
                {wait}
            except KeyboardInterrupt:
                print("interrupted")
            print(cancelled.wait(30))
    """
    assert run_python(program) == "interrupted\nTrue\n"


def test_ctrl_c_ends_the_grace_period_of_an_engine_that_closes(run_python):
    program = """
        import os, signal, sys, threading
        from petasos import Engine, Rpc

        def interrupt_the_wait():
            while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "_block":
                os.sched_yield()
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        HANG, started, engine = Rpc("hang"), threading.Event(), Engine()
        engine.register(HANG, lambda call, args: started.set() or call.cancelled().wait())
        call = engine.local_peer().call(HANG, timeout=500)
        started.wait()
        engine.shutdown(500)
        try:
            threading.Thread(target=interrupt_the_wait).start()
            engine.close()
        except KeyboardInterrupt:
            print(engine.closed().wait())
    """
    assert run_python(program) == "None\n"


@pytest.mark.parametrize("transport", ["shm://", "tcp://"])
def test_forked_children_build_their_own_engines_beside_a_busy_parent(run_python, transport):
    program = f"""
        import asyncio, multiprocessing, threading, warnings
        import petasos
        from petasos import Engine, Rpc

        warnings.filterwarnings("ignore", message=".*multi-threaded.*")
        ECHO, server, client = Rpc("echo"), Engine(listen="{transport}"), Engine()
        server.register(ECHO, lambda call, args: args)
        peer, done = client.peer(server.addr), threading.Event()
        exposed, pool = client.expose_write(bytearray(10)), client.pool(1, 4096)
        buffer, pending = pool.get().wait(), pool.get()

        async def awaiting(operation):
            return await operation

        def child(number):
            for use in [
                lambda: peer.call(ECHO).wait(),
                lambda: asyncio.run(awaiting(peer.ping())),
                lambda: server.register(Rpc("other"), print),
                lambda: exposed.reclaim().wait(),
                pending.wait,
            ]:
                try:
                    use()
                except petasos.WrongContext:
                    continue
                raise AssertionError("an inherited engine was used")
            buffer.release()
            server.close()
            return Engine().peer(server.addr).call(ECHO, number).wait()

        def keep_busy():
            while not done.is_set():
                assert peer.call(ECHO, 1).wait() == 1

        busy = threading.Thread(target=keep_busy)
        busy.start()
        try:
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as children:
                print(sum(children.map(child, range(20), chunksize=1)))
        finally:
            done.set()
        print(peer.call(ECHO, "still up").wait())
    """
    assert run_python(program) == "190\nstill up\n"


def test_forked_child_exits_in_order_and_leaves_the_parent_its_engines(run_python):
    program = """
        import os, sys, warnings
        from petasos import Engine, Rpc

        warnings.filterwarnings("ignore", message=".*multi-threaded.*")
        ECHO, server = Rpc("echo"), Engine(listen=["shm://", "tcp://"])
        server.register(ECHO, lambda call, args: args)
        peer = Engine().peer(server.addr)
        peer.ping().wait()
        if os.fork() == 0:
            sys.exit(0)
        print(os.wait()[1], peer.call(ECHO, "still up").wait())
    """
    assert run_python(program) == "0 still up\n"


def test_exit_closes_open_engines_and_sends_what_is_on_its_way(run_python, server):
    notes = queue.Queue()
    server.register(Rpc("note"), lambda call, args: notes.put(args))
    program = f"""
        import threading
        from petasos import Engine, Error, Rpc

        ECHO, engine = Rpc("echo"), Engine(listen="tcp://")
        engine.register(ECHO, lambda call, args: args)
        exposed, buffer = engine.expose_write(bytearray(10)), engine.pool(1, 4096).get().wait()
        unfinished = engine.closed()

        def keep_busy():
            while True:
                try:
                    engine.local_peer().call(ECHO, 1).wait()
                except Error:
                    pass

        for _ in range(3):
            threading.Thread(target=keep_busy, daemon=True).start()
        peer = engine.peer("{server.addr}")
        for number in range(1000):
            peer.notify(Rpc("note"), number)
    """
    assert run_python(program) == ""
    assert sorted(notes.get(timeout=30) for _ in range(1000)) == list(range(1000))


def test_exit_is_clean_although_a_handler_never_ends(run_python):
    program = """
        import sys, threading, time
        from petasos import Engine, Rpc

        class SlowToGo:
            # Gives the handler time to ask for the GIL of an interpreter that is ending.
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def endless(call, args):
            started.set()
            while True:
                time.sleep(0.001)

        sys.modules["slow to go"], started = SlowToGo(), threading.Event()
        engine = Engine(config={"limits": {"linger": "50ms"}})
        engine.register(Rpc("endless"), endless)
        engine.local_peer().notify(Rpc("endless"))
        print(started.wait())
    """
    assert run_python(program) == "True\n"
