"""Measures the Python package against grpcio and against Rust, and fails if it misses a target.

Each round starts every contender's server and client anew, one contender after another. A ratio is
taken within each round. `run` builds what this needs.
"""

import argparse
import os
import statistics
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
PETASOS = (sys.executable, str(HERE / "with_petasos.py"))
GRPCIO = (sys.executable, str(HERE / "with_grpcio.py"))
SOCKET = (sys.executable, str(HERE / "with_socket.py"))
RUST = ("from-heap",)
# NumPy asks for huge pages and a Vec does not, which would flatter Python beside Rust.
SMALL_PAGES = ("env", "NUMPY_MADVISE_HUGEPAGE=0", *PETASOS)

ENVIRONMENT = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}


class Contender(NamedTuple):
    program: tuple[str, ...]
    listen: str
    client: str


class Line(NamedTuple):
    work: str
    ours: Contender
    rival: str
    theirs: Contender
    target: float | None


def array(transport: str, ours: tuple[str, ...], *rest: Any) -> Line:
    return Line(f"64 MiB, {transport}, ms", Contender(ours, f"{transport}://", "array"), *rest)


WHOLE = "grpcio, in one message", Contender(GRPCIO, "tcp://", "array")
CHUNKS = "grpcio, in a stream of 1 MiB messages", Contender(GRPCIO, "tcp://", "chunks")
LINES = [
    Line(
        "round trip, tcp, µs",
        Contender(PETASOS, "tcp://", "echo"),
        "grpcio",
        Contender(GRPCIO, "tcp://", "echo"),
        4,
    ),
    array("tcp", PETASOS, *WHOLE, 5),
    array("tcp", PETASOS, *CHUNKS, 5),
    array("shm", PETASOS, *CHUNKS, 5),
    array("tcp", PETASOS, "a bare socket", Contender(SOCKET, "tcp://", "array"), None),
    array("tcp", SMALL_PAGES, "Rust from the heap", Contender(RUST, "tcp://", "array"), 0.9),
    array("shm", SMALL_PAGES, "Rust from the heap", Contender(RUST, "shm://", "array"), 0.9),
]


def measure(contender: Contender, server_core: str, client_core: str) -> float:
    """The mean seconds of its calls."""
    serve = ["taskset", "--cpu-list", server_core, *contender.program, "serve", contender.listen]
    call = ["taskset", "--cpu-list", client_core, *contender.program, contender.client]
    options = {"stdout": subprocess.PIPE, "text": True, "env": ENVIRONMENT}
    with subprocess.Popen(serve, stdin=subprocess.PIPE, **options) as server:
        addr = server.stdout.readline().strip()
        return float(subprocess.run([*call, addr], check=True, timeout=60, **options).stdout)


def summary(values: list[float]) -> str:
    """Their median, with their range in brackets."""
    middle, least, most = (
        f"{it:.0f}" if it >= 100 else f"{it:#.3g}"
        for it in [statistics.median(values), min(values), max(values)]
    )
    return f"{middle} [{least}\N{EN DASH}{most}]"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--server-core", default="0", help="a core, or a list of cores")
    parser.add_argument("--client-core", default="1", help="a core, or a list of cores")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    times: dict[Contender, list[float]] = {it: [] for on in LINES for it in [on.ours, on.theirs]}
    for number in range(options.rounds):
        for contender in reversed(times) if number % 2 else times:
            times[contender].append(measure(contender, options.server_core, options.client_core))

    versions = f"Python {sys.version.split()[0]}, grpcio {version('grpcio')}"
    print(f"{versions}. Medians of {options.rounds} rounds, with their ranges.\n")
    print("| | Python | against | theirs | times as fast | at least | holds |")
    print("|---|---|---|---|---|---|---|")
    missed = []
    for line in LINES:
        ours, theirs = times[line.ours], times[line.theirs]
        ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
        holds = line.target is None or statistics.median(ratios) >= line.target
        scale = 1e3 if line.work.endswith("ms") else 1e6
        ours, theirs = (summary([scale * time for time in side]) for side in [ours, theirs])
        verdict = [str(line.target), "yes" if holds else "**no**"] if line.target else ["", ""]
        print(
            "|", " | ".join([line.work, ours, line.rival, theirs, summary(ratios), *verdict]), "|"
        )
        if not holds:
            missed.append(f"\n- {line.work}, against {line.rival}")
    print("\nMissed:" + "".join(missed) if missed else "\nEvery target that was measured holds.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
