"""Plants faults in a copy of the tree, one at a time. The tests must catch each.

Each file in `faults/` has a table, FAULTS. Its keys are files of the package. Each value has the
tests that should mind, and then the file's faults as (description, text, replacement).
"""

import argparse
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Fault(NamedTuple):
    table: str
    file: str
    tests: str
    description: str
    text: str
    replacement: str


def all_faults():
    """Return the faults, with those in C last, so that no other meets their builds."""
    faults = [
        Fault(table.stem, file, tests, *fault)
        for table in sorted(Path(__file__).with_name("faults").glob("*.py"))
        for file, (tests, *own) in runpy.run_path(table)["FAULTS"].items()
        for fault in own
    ]
    return sorted(faults, key=lambda fault: "csrc" in fault.file)


def problems(faults):
    """Yield a line for each reason why one of the faults cannot be planted or tested."""
    for fault in faults:
        path = ROOT / "autocast" / fault.file
        entry = f"faults/{fault.table}.py, {fault.description!r}"
        count = path.read_text("utf-8").count(fault.text) if path.exists() else 0
        if count != 1:
            yield f"{entry}: {fault.text!r} is in {fault.file} {count} times, not once"
        for name in fault.tests.split():
            if not (ROOT / "tests" / name).exists():
                yield f"{entry}: there is no tests/{name}"


def catches(copy, tests):
    """Return the first test that fails, or None."""
    paths = [f"tests/{name}" for name in tests.split()]
    command = [sys.executable, "-m", "pytest", "--quiet", "--exitfirst", "--tb=no", *paths]
    env = {"HYPOTHESIS_PROFILE": "unshrunk", "PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(copy)}
    done = subprocess.run(command, cwd=copy, env=os.environ | env, capture_output=True, text=True)
    failure = re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.MULTILINE)
    assert failure or done.returncode == 0, done.stdout + done.stderr  # a fault must import
    return failure and failure[1]


def build(copy):
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", "--force"]
    subprocess.run(command, cwd=copy, check=True, capture_output=True)


def rewrite(path, source):
    path.write_text(source, "utf-8")
    # Python would take the old bytecode for a source of the same size, written in the same second.
    Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)


def count_missed(faults):
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        unwanted = shutil.ignore_patterns(".*", "build", "site", "__pycache__")
        copy = shutil.copytree(ROOT, Path(folder, "tree"), ignore=unwanted)
        for fault in faults:
            path = copy / "autocast" / fault.file
            source = path.read_text("utf-8")
            rewrite(path, source.replace(fault.text, fault.replacement))
            if "csrc" in fault.file:
                build(copy)
            failure = catches(copy, fault.tests)
            missed += failure is None
            print(f"{fault.file:42}{fault.description:52}{failure or 'MISSED'}", flush=True)
            rewrite(path, source)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="tables' names, or parts of descriptions")
    parser.add_argument("--check", action="store_true", help="only check that the tables apply")
    options, faults = parser.parse_args(), all_faults()
    if found := [*problems(faults)]:
        sys.exit("\n".join(found))
    if words := options.words:
        faults = [x for x in faults if any(w == x.table or w in x.description for w in words)]
        if not faults:
            parser.error(f"no table or description matches {words}")
    if options.check:
        return
    tests = dict.fromkeys(name for fault in faults for name in fault.tests.split())
    if failure := catches(ROOT, " ".join(tests)):
        sys.exit(f"{failure} fails with no fault, and so would seem to catch any: mend it first")
    if missed := count_missed(faults):
        sys.exit(f"{missed} of {len(faults)} faults got through")


if __name__ == "__main__":
    main()
