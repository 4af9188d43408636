"""The test programs of Python and C, each as the other's client and server."""

import os
import subprocess
import sys

import interop
import pytest
from petasos import Engine

PYTHON = [sys.executable, interop.__file__]
C = [os.environ.get("PETASOS_C_INTEROP")]
NEEDS_C = pytest.mark.skipif(C == [None], reason="needs PETASOS_C_INTEROP")


@pytest.mark.parametrize(
    ("serving", "calling"),
    [
        pytest.param(PYTHON, PYTHON, id="python calls python"),
        pytest.param(PYTHON, C, id="c calls python", marks=NEEDS_C),
        pytest.param(C, PYTHON, id="python calls c", marks=NEEDS_C),
    ],
)
def test_server_serves_until_it_is_told_to_end(serving, calling, tmp_path):
    with (
        Engine() as engine,
        subprocess.Popen([*serving, "server", tmp_path / "addr"]) as server,
    ):
        try:
            addr = engine.read_addr_file(tmp_path / "addr").wait()
            printed = subprocess.check_output([*calling, "client", addr], text=True, timeout=60)
            assert printed == "ok\n"
        finally:
            server.terminate()
    assert server.returncode == 0
