"""Python calls Rust, and Rust calls Python, in both encodings. `rust-peer` must be on the PATH."""

import dataclasses
import enum
import subprocess
import sys

import interop
import numpy as np
import petasos
import pytest
from petasos import RemoteRead, Rpc, f32, i8, i16, u8, u16, u32, u64


class Colour(enum.Enum):
    Red = enum.auto()
    Green = enum.auto()


@dataclasses.dataclass
class Record:
    name: str
    age: u16
    weight: f32
    small: tuple[i8, i16, u32, bool]
    blob: bytes
    tags: list[str]
    scores: dict[u8, float]
    colour: Colour
    parent: u64 | None = None


RECORD = Record(
    "Zoë", 299, 1.5, (-1, -300, 2**32 - 1, True), b"\xff", ["a"], {9: 0.5}, Colour.Green
)


@pytest.fixture(scope="module")
def rust_addr():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["rust-peer", "serve"], text=True, **pipes) as process:
        yield process.stdout.readline().strip()
    assert process.returncode == 0


@pytest.fixture(params=["shm", "tcp"])
def rust(request, rust_addr, client):
    [addr] = [addr for addr in rust_addr.split(",") if addr.startswith(request.param)]
    return client.peer(addr)


def output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=40).stdout


def test_python_calls_rust_with_no_schema(rust, client):
    assert rust.call(Rpc("interop.add"), (40, 2)).wait() == 42
    assert rust.call(Rpc("test.age"), RECORD).wait() == {
        **dataclasses.asdict(RECORD),
        "age": 300,
        "small": list(RECORD.small),
        "colour": "Green",
    }
    with client.expose_read(np.ones((500, 500), np.uint8)[::2]) as exposed:
        assert rust.call(Rpc("test.store"), {"key": "a", "data": exposed.handle}).wait() == 125_000


@pytest.mark.parametrize("named", [False, True])
def test_python_calls_rust_with_declared_types(rust, named):
    age = Rpc("test.age", args=Record, reply=Record, named=named)
    for record in [RECORD, dataclasses.replace(RECORD, parent=2**64 - 1)]:
        assert rust.call(age, record).wait() == dataclasses.replace(record, age=300)


def test_errors_of_rust_reach_python(rust):
    with pytest.raises(petasos.Other, match=r"^no luck$"):
        rust.call(Rpc("interop.fail")).wait()
    with pytest.raises(petasos.AppError) as caught:
        rust.call(Rpc("test.find"), "a").wait()
    assert caught.value.value == {"Missing": "a"}
    with pytest.raises(petasos.Encoding, match="missing field `data`"):
        rust.call(Rpc("test.store"), {"key": "a"}).wait()


def test_rust_calls_python(server):
    def store(call, args):
        data = RemoteRead(args["data"])
        return sum(call.pull(data, bytearray(len(data))).wait())

    def find(call, key):
        raise KeyError(key) if key == "crash" else petasos.AppError({"Missing": key})

    interop.register(server)
    age = Rpc("test.age", args=Record, reply=Record)
    server.register(age, lambda call, it: dataclasses.replace(it, age=it.age + 1))
    server.register(Rpc("test.age_untyped"), lambda call, it: {**it, "age": it["age"] + 1})
    server.register(Rpc("test.store"), store)
    server.register(Rpc("test.find"), find)
    assert output("rust-peer", "call", server.addr) == "ok\n"


def test_interop_client_passes_against_rust(rust_addr):
    assert output(sys.executable, interop.__file__, "client", rust_addr) == "ok\n"
