"""Runs the examples in the last release's docs, from git's history, on the code as it is now.

None may start to raise, and one that prints or warns otherwise needs its entry in the changelog.
"""

import contextlib
import doctest
import os
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

ROOT = Path(__file__).parents[2]
RELEASE = "61b5f5c"  # 0.1.0

# How each example that has changed starts, and words from the changelog's entry for it.
CHANGES = {
    "autocast.audit(norm, x)": "Its advice is worded anew",
    "cast(np.array([500.0, np.inf])": "An infinity that becomes NaN in a float8 format",
    "print(ones.sum()": "lists of Arrays give float32",
    "print(np.asarray(doubled).sum()": "lists of Arrays give float32",
    "for softmax in (scipy.special.softmax": "Other libraries get float32",
    'print(frame["narrow"].mean()': "Other libraries get float32",
    'np.save("h.npy", h)': "`np.save` stores an Array as float32",
    "conv(np.ones((1, 28, 28, 3)))": "Many error messages",
    "w.numpy().round(2), scaling.skipped_steps": "makes a result float32, in a scope too",
    "model.get_weights()[0].dtype, model.predict(": "`predict` gives float32",
}


def git(*arguments):
    return subprocess.check_output(["git", "-C", ROOT, *arguments], encoding="utf-8")


class Runner(doctest.DocTestRunner):
    def __init__(self, warned):
        super().__init__(optionflags=doctest.ELLIPSIS)
        self.warned, self.changed, self.raised = warned, [], []

    def report_start(self, out, test, example):
        self.warned.clear()

    def report_success(self, out, test, example, got):
        if self.warned:
            self.changed.append(example.source)

    def report_failure(self, out, test, example, got):
        self.changed.append(example.source)

    def report_unexpected_exception(self, out, test, example, exc_info):
        self.raised.append(f"{example.source}raises {exc_info[1]!r}")


def main():
    pages = [x for x in git("ls-tree", "-r", "--name-only", RELEASE).split() if x.endswith(".md")]
    with warnings.catch_warnings(record=True) as warned, contextlib.ExitStack() as stack:
        warnings.simplefilter("always")
        runner = Runner(warned)
        for page in pages:
            os.chdir(stack.enter_context(tempfile.TemporaryDirectory()))
            blocks = re.findall(r"```pycon\n(.*?)```", git("show", f"{RELEASE}:{page}"), re.DOTALL)
            runner.run(doctest.DocTestParser().get_doctest("\n".join(blocks), {}, page, page, 0))
        os.chdir(ROOT)
    changelog, faults = " ".join((ROOT / "CHANGELOG.md").read_text("utf-8").split()), runner.raised
    for source in runner.changed:
        if not any(source.startswith(x) and words in changelog for x, words in CHANGES.items()):
            faults.append(f"{source}has changed, and the changelog does not say so")
    print(
        f"{runner.tries} examples, of which {len(runner.changed)} have changed", *faults, sep="\n"
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
