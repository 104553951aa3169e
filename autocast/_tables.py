"""Formats rows of strings as a table, in plain text or in HTML."""

import html
from collections.abc import Container, Sequence

Table = Sequence[tuple[str, ...]]  # The first row is the header.


def printable(text: str) -> str:
    """Escape line breaks and control characters, which would break a table's layout."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def as_lines(rows: Table, right_aligned: Container[int] = ()) -> list[str]:
    """Return a line for each row. `right_aligned` has the indices of columns to align right."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = [printable(cell) for cell in column]
        width = max(map(len, cells))
        pad = str.rjust if index in right_aligned else str.ljust
        columns.append([pad(cell, width) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def as_html(rows: Table) -> str:
    """Return a ``<table>`` element, with the text of its cells escaped."""
    cells = (
        "".join(f'<{tag} style="text-align: left">{html.escape(x)}</{tag}>' for x in row)
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
