"""What the audit's tests share."""

import inspect


def marks(*functions):
    """Return the kind and the line of each finding that a comment in the functions announces."""
    found = []
    for lines, first in map(inspect.getsourcelines, functions):
        found += [(x.split("# ")[1].strip(), first + i) for i, x in enumerate(lines) if "  # " in x]
    return found


def found(report):
    return [(x.kind, x.lineno) for x in report.findings]
