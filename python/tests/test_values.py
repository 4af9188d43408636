"""What becomes of each value, with declared types and without."""

import enum
from dataclasses import dataclass, field
from typing import Any, NewType, Optional

import numpy as np
import petasos
import pytest
from petasos import Rpc, f32, i8, u8, u64

ECHO = Rpc("test.echo")


class Colour(enum.IntEnum):
    Red = 5
    Green = 9


@dataclass
class Point:
    x: int
    y: float = 0.5
    cached: int = field(default=0, init=False)


@dataclass
class Tree:
    children: "list[Tree]"


@pytest.fixture
def round_trip(engine):
    def trip(value, served=ECHO, called=None):
        engine.register(served, lambda call, args: args)
        try:
            return engine.local_peer().call(called or served, value).wait()
        finally:
            engine.unregister(served)

    return trip


def echo_of(annotation, **options):
    return Rpc("test.echo", args=annotation, reply=annotation, **options)


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        0,
        -(2**63),
        2**64 - 1,
        1.5,
        "",
        "Zoë",
        b"\0\xff",
        [1, [2.0]],
        {"a": {(1, 2): []}},
    ],
)
def test_ordinary_value_comes_back_as_it_was(round_trip, value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, 2), [1, 2]),
        ({3}, [3]),
        (bytearray(b"ab"), b"ab"),
        (memoryview(b"abcd")[::2], b"ac"),
        (Point(1), {"x": 1, "y": 0.5}),
        (Tree([Tree([])]), {"children": [{"children": []}]}),
        (Colour.Green, "Green"),
        ([np.int16(3), np.float32(0.5), np.bool_(True)], [3, 0.5, True]),
    ],
)
def test_undeclared_value_arrives_in_its_plain_form(round_trip, value, expected):
    assert repr(round_trip(value)) == repr(expected)


def test_long_message_comes_back(round_trip):
    data = bytes(range(256)) * 40_000
    assert round_trip(data) == data


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (None, None),
        (tuple[i8, u64, f32, bool], (-128, 2**64 - 1, 0.25, True)),
        (list[Point], [Point(1), Point(-2, 3.0)]),
        (dict[tuple[u8, str], bytes | None], {(1, "a"): b"x", (2, ""): None}),
        (Optional[Colour], Colour.Green),  # noqa: UP045
        (list[u8 | None], [None, 255]),
        (NewType("Key", str), "key"),
    ],
)
def test_declared_value_arrives_as_its_type(round_trip, annotation, value, named):
    assert repr(round_trip(value, echo_of(annotation, named=named))) == repr(value)


def test_any_inside_a_declared_type_has_it_called_with_names(round_trip):
    assert round_trip((1, [2]), ECHO, echo_of(tuple[int, Any])) == (1, [2])


def test_named_dataclass_gains_and_loses_fields(round_trip):
    @dataclass
    class Newer:
        x: int
        note: str | None
        z: int = 7

    newer, older = echo_of(Newer, named=True), echo_of(Point)
    assert round_trip(Newer(1, "a", 2), older, newer) == Newer(1, None, 7)
    with pytest.raises(petasos.Encoding, match="missing field `x`"):
        round_trip({"y": 1.0}, older, ECHO)


def test_check_in_a_dataclass_fails_the_call(round_trip):
    @dataclass
    class Positive:
        number: int

        def __post_init__(self):
            if self.number <= 0:
                raise ValueError("it is not positive")

    with pytest.raises(petasos.Encoding, match="ValueError: it is not positive"):
        round_trip({"number": 0}, echo_of(Positive), ECHO)


def test_interrupt_during_decoding_stays_an_interrupt(round_trip):
    @dataclass
    class Interrupted:
        def __post_init__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        round_trip({}, ECHO, Rpc("test.echo", reply=Interrupted))


def itself():
    cycle = []
    cycle.append(cycle)
    return cycle


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (Any, object(), "type object is not an ordinary value"),
        (Any, Point, "type type is not an ordinary value"),
        (Any, np.zeros(3), "expose it"),
        (Any, 2**64, "18446744073709551616 is not an i64"),
        (Any, "\udc80", "surrogates"),
        (Any, itself(), "holds itself"),
        (u8, 256, "256 is not a u8"),
        (int, 1.5, "float is not an i64"),
        (list[str], "abc", "str is not a list"),
        (tuple[int, int], (1,), "declared length"),
        (Point, Point("a"), "field x: an object of type str"),
        (Point, {"x": 1}, "declared dataclass"),
        (Colour, 5, "declared enum"),
        (petasos.RemoteRead, b"", "RemoteRead"),
    ],
)
def test_value_that_does_not_fit_is_refused_before_it_is_sent(engine, annotation, value, text):
    with pytest.raises(petasos.Encoding, match=text) as caught:
        engine.local_peer().call(echo_of(annotation), value)
    assert 'call "test.echo" failed: cannot encode' in str(caught.value)
    assert not caught.value.may_have_run


@pytest.mark.parametrize(
    ("served", "called", "value", "text"),
    [
        (ECHO, echo_of(int), 1, "positional.*give that Rpc its args"),
        (Rpc("test.echo", args=int), echo_of(int), 1, "positional.*give that Rpc its reply"),
        (echo_of(u8), echo_of(int), 1, "7 bytes are left over"),
        (echo_of(int), echo_of(u8), 1, "end too early"),
        (echo_of(str), ECHO, 1, "expected a str"),
        (echo_of(Point), ECHO, "a", "expected the declared dataclass"),
        (echo_of(list[int]), ECHO, {}, "expected a list"),
        (echo_of(tuple[int, int]), ECHO, [1, 2, 3], "cannot decode the arguments"),
        (echo_of(Colour), ECHO, "Blue", "unknown variant `Blue`"),
        (echo_of(petasos.RemoteRead), ECHO, b"\1", "handle is damaged"),
        (Rpc("test.echo", reply=str), ECHO, 1, "cannot encode the reply: 1 is not a str"),
        (ECHO, Rpc("test.echo", reply=str), 1, "cannot decode the reply"),
    ],
)
def test_sides_that_disagree_get_an_encoding_error(round_trip, served, called, value, text):
    with pytest.raises(petasos.Encoding, match=text):
        round_trip(value, served, called)


@pytest.mark.parametrize("annotation", [int | str, set[int], tuple[int, ...], complex, "int", Tree])
def test_type_that_cannot_be_declared_is_refused(annotation):
    with pytest.raises(petasos.InvalidInput, match=r"cannot declare|contains itself"):
        echo_of(annotation)
