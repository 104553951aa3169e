"""Every example in the docs and the docstrings runs, and prints what it says."""

import doctest
import importlib
import itertools
import pkgutil
import re

import numpy as np
import pytest
from support import ROOT

import autocast

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = ["autocast"] + [
    module.name for module in pkgutil.walk_packages(autocast.__path__, "autocast.")
]


def run(tests):
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for test in tests:
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
    return runner.tries


def with_needs(page):
    needs_peers = re.search("import torch|find_model", page.read_text("utf-8"))
    return pytest.param(page, marks=[pytest.mark.peers] * bool(needs_peers))


@pytest.mark.parametrize("page", [*map(with_needs, PAGES)], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    blocks = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
    assert {language for language, _ in blocks} <= {"pycon", "sh"}
    session = "\n".join(code for language, code in blocks if language == "pycon")
    run([doctest.DocTestParser().get_doctest(session, {}, page.name, str(page), 0)])
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_docstrings():
    names = {"np": np, "autocast": autocast}
    finder = doctest.DocTestFinder()
    modules = [importlib.import_module(name) for name in MODULES]
    tries = run(test for module in modules for test in finder.find(module, extraglobs=names))
    sources = (path.read_text("utf-8") for path in (ROOT / "autocast").rglob("*.py"))
    assert tries == sum(source.count(">>> ") for source in sources)


def test_the_promotion_table_is_true():
    text = (ROOT / "docs" / "casting.md").read_text("utf-8")
    table = re.search(r"\| other operand.*?\n\n", text, re.DOTALL)[0].strip().splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[2:-1]] for line in table)
    assert len(rows) > 5
    for row, column in itertools.product(rows, range(1, len(header))):
        other = eval(row[0], {"np": np, "cast": autocast.cast})
        x = autocast.cast(np.ones(1), header[column])
        outside, _, inside = row[column].partition(" / ")
        assert (x + other).dtype == autocast.cast(1.0, outside).dtype
        with autocast.enable_auto_cast_variables(x.dtype):
            assert (x + other).dtype == autocast.cast(1.0, inside or outside).dtype
