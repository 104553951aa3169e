"""Turns weights' names into the glob patterns that a user would write for ``weights=``."""

import collections
import fnmatch
import glob
import re
from collections.abc import Collection, Iterable, Mapping

# This finds the 3 in "h.3.weight" and in "dense_3.kernel".
_NUMBER = re.compile(r"(?<![^._])\d+(?![^.])")


def families(names: Iterable[str], known: Collection[str]) -> dict[str, list[str]]:
    """Group the names that differ in a number alone, by a pattern that matches no other `known`."""
    by_pattern, found = collections.defaultdict(list), {}
    for name in names:
        by_pattern[_NUMBER.sub("*", glob.escape(name))].append(name)
    for pattern, members in by_pattern.items():
        if sum(fnmatch.fnmatchcase(x, pattern) for x in known) == len(members) > 1:
            found[pattern] = members
        else:
            found |= {glob.escape(name): [name] for name in members}
    return found


def mapping_for(pattern: str, formats: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the rules that give each name of a family its format, the exceptions first."""
    [(usual, _)] = collections.Counter(formats.values()).most_common(1)
    return {glob.escape(name): x for name, x in formats.items() if x != usual} | {pattern: usual}
