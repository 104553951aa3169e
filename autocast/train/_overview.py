"""The table that `Model.summary` prints."""

from collections.abc import Iterator
from typing import Any

from autocast.layers import _shapes


def lines(model: Any, specs: dict[int, Any]) -> Iterator[str]:
    rows = [("Layer", "Type", "Output shape", "Policy", "Parameters")]
    for layer in model.layers:
        shape = str(_shapes.shapes_in(specs[id(layer)])) if id(layer) in specs else "?"
        count = sum(variable.size for variable in layer.weights)
        rows.append(
            (layer.name, type(layer).__name__, shape, layer.dtype_policy.name, f"{count:,}")
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    header, *body = (
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    )
    yield from (f"Model {model.name!r}", header, "-" * len(header), *body, "-" * len(header))
    for kind, variables in {
        "Total": model.weights,
        "Trainable": model.trainable_weights,
        "Non-trainable": model.non_trainable_weights,
    }.items():
        yield f"{kind} params: {sum(variable.size for variable in variables):,}"
