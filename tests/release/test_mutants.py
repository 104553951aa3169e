"""The faults of `make test-mutants` still fit the code."""

import subprocess
import sys

import mutants


def test_each_fault_can_be_planted():
    done = subprocess.run(
        [sys.executable, mutants.__file__, "--check"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_check_finds_a_fault_that_does_not_fit():
    sound = mutants.Fault("core", "__init__.py", "release", "a slip", "__all__ =", "_ =")
    assert not [*mutants.problems([sound])]
    for change in {"text": "no such text"}, {"text": "import"}, {"file": "a.py"}, {"tests": "a.py"}:
        [problem] = mutants.problems([sound._replace(**change)])
        assert "faults/core.py, 'a slip'" in problem
