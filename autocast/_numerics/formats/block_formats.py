"""The formats that weights are held in. A new one is a row of this table."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from autocast._numerics.formats import codecs
from autocast._numerics.formats.format import FORMATS, Format, NDArray


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class BlockFormat(Format):
    """The `Format` of a `QuantizedArray`. It equals its name, in any letter case.

    Its limits are those of the values that it decodes to. Its `storage` is uint8, unless it is
    float16 or bfloat16.

    Attributes
    ----------
    block_size, block_bytes
        The values in a block, and the bytes that they take.
    """

    _name: str
    block_size: int
    block_bytes: int
    _decode: Callable[[NDArray], NDArray]
    _encode: Callable[[NDArray], codecs.Encoded] | None  # None for a format that is only read

    @property
    def name(self) -> str:
        return self._name

    @property
    def bits(self) -> float:
        """The bits that a weight takes, with its share of the scales."""
        return 8 * self.block_bytes / self.block_size

    def __eq__(self, other: Any) -> bool:
        if type(other) is BlockFormat:
            return self is other
        if isinstance(other, str) and other.lower() == self._name:
            return True
        return self.block_size == 1 and FORMATS[self.storage.type] == other

    def __hash__(self) -> int:
        return hash(self.storage if self.block_size == 1 else self._name)

    def __repr__(self) -> str:
        return f"Format({self._name!r})"

    def __str__(self) -> str:
        return self._name

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._name,)


def row_bytes(format: BlockFormat, length: int) -> int:
    return math.ceil(length / format.block_size) * format.block_bytes


def _unpickled(name: str) -> BlockFormat:
    """Pickles name this function: do not move it."""
    return BLOCK_FORMATS[name]


def _row(name: str, *traits: Any, limits: Format = FORMATS[np.float32]) -> BlockFormat:
    storage = limits.storage if limits.name == name else np.dtype(np.uint8)
    described = limits.mantissa_bits, limits.min_exponent, limits.max, limits.has_infinity
    return BlockFormat(storage, *described, "", name, *traits)


def _of_floats(format: Format) -> BlockFormat:
    coders = (codecs.decode_floats, codecs.encode_floats)
    coding = (functools.partial(coder, format.storage) for coder in coders)
    return _row(format.name, 1, format.storage.itemsize, *coding, limits=format)


BLOCK_FORMATS = {
    format.name: format
    for format in (
        _of_floats(FORMATS[np.float16]),
        _of_floats(FORMATS[ml_dtypes.bfloat16]),
        _row("q8_0", 32, 34, codecs.decode_q8_0, codecs.encode_q8_0),
        _row("q5_0", 32, 22, codecs.decode_q5_0, codecs.encode_q5_0),
        _row("q4_0", 32, 18, codecs.decode_q4_0, codecs.encode_q4_0),
        _row("iq4_nl", 32, 18, codecs.decode_iq4_nl, codecs.encode_iq4_nl),
        _row("mxfp4", 32, 17, codecs.decode_mxfp4, codecs.encode_mxfp4),
        _row("e4m3", 128, 132, codecs.decode_e4m3, codecs.encode_e4m3),
        _row("e4m3_32", 32, 36, codecs.decode_e4m3, codecs.encode_e4m3),
        _row("q5_1", 32, 24, codecs.decode_q5_1, None),
        _row("q4_1", 32, 20, codecs.decode_q4_1, None),
        _row("q6_k", 256, 210, codecs.decode_q6_k, None),
        _row("q5_k", 256, 176, codecs.decode_q5_k, None),
        _row("q4_k", 256, 144, codecs.decode_q4_k, None),
    )
}
