"""A server that pulls from a client's memory and pushes into it, with no copy on either side.

It needs only the standard library. A NumPy array, or a strided view of one, works in the same way.
"""

from array import array

from petasos import Call, Engine, RemoteRead, RemoteWrite, Rpc

SUM = Rpc("example.sum", args=RemoteRead, reply=float)
COUNT_UP = Rpc("example.count_up", args=RemoteWrite, reply=None)


def serve(server: Engine) -> None:
    # The server holds at most these 4 MiB for sums, however much its clients send.
    pool = server.pool(4, 1 << 20)

    def add_up(call: Call, values: RemoteRead) -> float:
        return sum(sum(chunk.cast("d")) for chunk in call.pull_chunks(values, pool))

    def count_up(call: Call, into: RemoteWrite) -> None:
        step = pool.buffer_size // 8
        for start in range(0, len(into) // 8, step):
            values = array("d", range(start, min(start + step, len(into) // 8)))
            call.push(values, into[8 * start :]).wait()

    server.register(SUM, add_up)
    server.register(COUNT_UP, count_up)


def main() -> None:
    with Engine(listen=["shm://", "tcp://"]) as server, Engine() as client:
        serve(server)
        peer, count = client.peer(server.addr), 1_000_000
        values = array("d", bytes(8 * count))

        with client.expose_write(values) as exposed:
            peer.call(COUNT_UP, exposed.handle).wait()
        assert values == array("d", range(count))

        with client.expose_read(memoryview(values)[::2]) as exposed:
            total = peer.call(SUM, exposed.handle).wait()
        assert total == sum(range(0, count, 2))
        print(f"the even numbers below {count} add up to {total:.0f}")


if __name__ == "__main__":
    main()
