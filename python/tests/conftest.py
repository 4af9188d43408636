import subprocess
import sys
import textwrap

import pytest
from petasos import Engine


@pytest.fixture(params=["shm://", "tcp://"])
def server(request):
    with Engine(listen=request.param) as engine:
        yield engine


@pytest.fixture
def client():
    with Engine() as engine:
        yield engine


@pytest.fixture
def peer(server, client):
    return client.peer(server.addr)


@pytest.fixture
def engine():
    """One that calls itself, where the transport does not matter."""
    with Engine() as engine:
        yield engine


@pytest.fixture
def run_python(tmp_path):
    """Runs a program that must end well and write no error, and returns what it printed."""

    def run(source):
        program = tmp_path / "program.py"
        program.write_text(textwrap.dedent(source))
        command = [sys.executable, "-X", "dev", program]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=40)
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout

    return run
