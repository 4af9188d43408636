import re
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
        # In that mode asyncio also times each step, which says only how busy the machine is.
        errors = re.sub(r"(?m)^Executing <.*> took [\d.]+ seconds\n", "", ended.stderr)
        assert (ended.returncode, errors) == (0, "")
        return ended.stdout

    return run
