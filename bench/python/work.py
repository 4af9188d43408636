"""The work that each library is given, and how it is timed."""

import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

COUNT = 8 << 20
PERIOD = 0.5


def announce_and_serve(addr: str) -> None:
    """Prints the address, and returns when the input closes."""
    print(addr, flush=True)
    sys.stdin.read()


def time_echoes(echo: Callable[[bytes], bytes]) -> None:
    """Prints the mean seconds of a call that gets 8 bytes back."""

    def step(number: int) -> bool:
        message = number.to_bytes(8)
        return echo(message) == message

    _time(step)


def time_arrays(store: Callable[[Values], float]) -> None:
    """Prints the mean seconds of a call that gives the server 64 MiB, and gets their last element."""
    values = np.arange(COUNT, dtype=np.float64)

    def step(number: int) -> bool:
        values[-1] += 1
        return store(values) == values[-1]

    _time(step)


def _time(step: Callable[[int], bool]) -> None:
    # The first period makes the connection, and warms both sides up.
    for period in [PERIOD / 5, PERIOD]:
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < period:
            if not step(count):
                sys.exit("the reply is wrong")
            count += 1
    print(elapsed / count)
