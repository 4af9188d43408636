"""A server with a plain handler and an async one, and a client that blocks and then awaits."""

import asyncio
from dataclasses import dataclass

from petasos import Call, Engine, Rpc


@dataclass
class Greeting:
    name: str
    times: int = 1


GREET = Rpc("example.greet", args=Greeting)
SQUARE = Rpc("example.square")


def greet(call: Call, greeting: Greeting) -> list[str]:
    return [f"hello, {greeting.name}"] * greeting.times


async def square(call: Call, number: int) -> int:
    await asyncio.sleep(0.01)
    return number * number


def blocking(server: Engine, client: Engine) -> None:
    server.register(GREET, greet)
    lines = client.peer(server.addr).call(GREET, Greeting("world", times=2)).wait()
    assert lines == ["hello, world", "hello, world"]
    print(lines[0])


async def awaiting(server: Engine, client: Engine) -> None:
    server.register(SQUARE, square)
    peer = client.peer(server.addr)
    squares = await asyncio.gather(*(peer.call(SQUARE, number) for number in range(1, 101)))
    assert sum(squares) == 338_350
    print(f"the first 100 squares add up to {sum(squares)}")


if __name__ == "__main__":
    with Engine(listen="tcp://") as server, Engine() as client:
        blocking(server, client)
        asyncio.run(awaiting(server, client))
