"""The argument that says which weights are held in which format."""

import contextlib
import dataclasses
import fnmatch
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from autocast._numerics.formats.block_formats import BLOCK_FORMATS, BlockFormat, row_bytes
from autocast._numerics.formats.format import FORMATS, Format
from autocast._numerics.formats.names import as_dtype

WeightsLike: TypeAlias = str | Format | Mapping[str, str | Format | None]

UNROUNDED = next(format for format in FORMATS.values() if format.name == "float32")
_MOST_WASTE = 1 << 17  # bytes, beyond a tensor's size in 16 bits
_OF_DTYPES = BLOCK_FORMATS | {"float32": UNROUNDED, "float8_e4m3fn": BLOCK_FORMATS["e4m3"]}


def _format_named(given: Any) -> Format:
    """Return the BlockFormat to write that a name or a dtype stands for, or UNROUNDED."""
    name = str(given).lower()
    with contextlib.suppress(TypeError, ValueError):
        name = name if name in BLOCK_FORMATS else as_dtype(given).name
    written = ", ".join(x.name for x in BLOCK_FORMATS.values() if x._encode)
    if (format := _OF_DTYPES.get(name)) is None:
        error = ValueError if isinstance(given, str | type | Format) else TypeError
        raise error(
            f"{given!r:.80} is not a format for weights: name one of {written} or float32, or "
            "pass a dict such as {'wte.*': 'q8_0', '*.weight': 'q4_0'}"
        )
    if type(format) is BlockFormat and format._encode is None:
        raise ValueError(
            f"autocast reads {name} from GGUF files, but does not write it: name one of {written}, "
            "or load a file that llama-quantize has made"
        )
    return format


def _swells(format: Format, shape: tuple[int, ...], axis: int) -> bool:
    """Return whether short rows, as of a convolution's kernel, would waste much on padding."""
    if type(format) is not BlockFormat or not -len(shape) <= axis < len(shape):
        return False
    length = shape[axis]
    waste = row_bytes(format, length) - 2 * length
    return waste > 0 and waste * (math.prod(shape) // length) > _MOST_WASTE


@dataclasses.dataclass(frozen=True, eq=False)
class Weights:
    """A checked ``weights=``. Equal arguments mostly give one object, which caches can key by."""

    given: Any  # This is the argument, with each format as its name.
    rules: tuple[tuple[str | None, Format | None], ...]  # A bare name has the pattern None.

    def __post_init__(self) -> None:
        vars(self)["_matching"] = functools.lru_cache(4096)(self._matching)

    def _matching(self, name: str) -> Format | None:
        return next((x for glob, x in self.rules if fnmatch.fnmatchcase(name, glob or "")), None)

    def format_of(self, name: str, shape: tuple[int, ...], axis: int = -1) -> Format | None:
        """Return a weight's BlockFormat, or UNROUNDED, or None if it is to be left alone."""
        if (bare := self.bare) is not None:
            return bare if len(shape) > 1 and not _swells(bare, shape, axis) else None
        format = self._matching(name)
        return format if shape or format is UNROUNDED else None

    @property
    def bare(self) -> Format | None:
        """The one format for all matrices, if there are no patterns."""
        return self.rules[0][1] if self.rules and self.rules[0][0] is None else None

    def unmatched(self, names: Collection[str]) -> list[str]:
        """Return the patterns that match none of `names`."""
        patterns = (pattern for pattern, _ in self.rules if pattern is not None)
        return [x for x in patterns if not any(fnmatch.fnmatchcase(name, x) for name in names)]

    def require_matches(self, names: Collection[str]) -> None:
        """Raise ValueError if a pattern matches none of `names`."""
        if patterns := self.unmatched(names):
            some = ", ".join(f"{name!r:.80}" for name in [*names][:4] if name)
            raise ValueError(
                f"the pattern {patterns[0]!r} matches no weight: it must match a whole dotted name"
                f"{some and f', such as {some}'}, and * stands for any text"
            )


@functools.lru_cache(64)
def _weights_of(rules: tuple[tuple[str | None, Format | None], ...]) -> Weights:
    given = {pattern: format and format.name for pattern, format in rules}
    return Weights(given.get(None, given), rules)


def as_weights(weights: Any) -> Weights | None:
    """Return what a format's name, a mapping from patterns to names, or None stands for."""
    if weights is None or type(weights) is Weights:
        return weights
    if not isinstance(weights, Mapping):
        return _weights_of(((None, _format_named(weights)),))
    for pattern in weights:
        if not isinstance(pattern, str):
            raise TypeError(
                f"expected a pattern for dotted names, got {pattern!r:.80}: use a string such as "
                "'*.mlp.*.weight'"
            )
    return _weights_of(
        tuple((key, None if x is None else _format_named(x)) for key, x in weights.items())
    )
