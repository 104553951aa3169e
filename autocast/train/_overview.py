"""The table that `Model.summary` prints."""

from collections.abc import Iterator
from typing import Any

from autocast import _tables
from autocast.layers import _shapes


def lines(model: Any, specs: dict[int, Any]) -> Iterator[str]:
    rows = [("Layer", "Type", "Output shape", "Policy", "Parameters")]
    for layer in model.layers:
        shape = str(_shapes.shapes_in(specs[id(layer)])) if id(layer) in specs else "?"
        count = sum(variable.size for variable in layer.weights)
        rows.append(
            (layer.name, type(layer).__name__, shape, layer.dtype_policy.name, f"{count:,}")
        )
    header, *body = _tables.as_lines(rows, right_aligned=[rows[0].index("Parameters")])
    yield from (f"Model {model.name!r}", header, "-" * len(header), *body, "-" * len(header))
    for label, variables in {
        "Total": model.weights,
        "Trainable": model.trainable_weights,
        "Non-trainable": model.non_trainable_weights,
    }.items():
        yield f"{label} params: {sum(variable.size for variable in variables):,}"
