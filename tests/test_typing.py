"""Users' annotated scripts, the tutorial among them, pass `mypy --strict`, and also run."""

import doctest
import runpy
import subprocess
import sys

import pytest
from support import ROOT

SCRIPTS = sorted((ROOT / "tests" / "typing").glob("*.py"))


@pytest.mark.peers  # What mypy infers depends on the version of NumPy, whose stubs it reads.
def test_mypy_accepts_the_scripts_and_the_tutorial(tmp_path):
    """A script marks each mistake with an ignore, which is an error if mypy finds none there."""
    examples = doctest.DocTestParser().get_examples((ROOT / "docs/tutorial.md").read_text("utf-8"))
    (tutorial := tmp_path / "tutorial.py").write_text("".join(x.source for x in examples), "utf-8")
    command = [sys.executable, "-m", "mypy", "--strict", tutorial, *SCRIPTS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"no issues found in {len(SCRIPTS) + 1} source files" in done.stdout, done.stdout


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_runs(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
