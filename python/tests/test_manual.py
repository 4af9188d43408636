"""The manual's programs and the examples run, and all that is public explains itself."""

import doctest
import inspect
import re
from pathlib import Path

import petasos
import pytest

PYTHON = Path(__file__).parents[1]
PAGE = (PYTHON.parent / "docs/python.md").read_text()
BLOCKS = re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("index", range(PAGE.count("```python")))
def test_code_in_the_manual_runs(run_python, index):
    assert "assert " in BLOCKS[index]
    run_python(BLOCKS[index])


@pytest.mark.parametrize(("name", "text"), [("hello", "hello, world"), ("bulk", "249999500000")])
def test_example_runs(run_python, name, text):
    assert text in run_python((PYTHON / f"examples/{name}.py").read_text())


def test_example_in_the_docstring_runs():
    failed, attempted = doctest.testmod(petasos)
    assert failed == 0 < attempted


def test_every_public_class_and_method_has_a_docstring():
    classes = [it for name in petasos.__all__ if isinstance(it := getattr(petasos, name), type)]
    members = [
        member
        for cls in classes
        for name, member in inspect.getmembers(cls)
        if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property))
    ]
    assert len(members) > 40
    assert [it for it in classes + members if not it.__doc__] == []
