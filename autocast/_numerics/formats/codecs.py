"""The reference implementations that turn blocks of float32 values into bytes, and back.

A decoder takes uint8 of shape (blocks, bytes), and gives float32 of shape (blocks, values). An
encoder goes the other way. The layouts are ggml's, apart from e4m3's.
"""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from autocast._numerics.formats.format import FLOAT32, DType, NDArray

IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)
# Each is tried as the level of a block's extreme value. block_coding.c has the same list.
_IQ4_TRIALS = np.array([*range(-142, -111, 3), *range(101, 134, 4)], FLOAT32)
_FP4_SIZES = np.array([0, 1, 2, 3, 4, 6, 8, 12], FLOAT32)  # twice those of float4_e2m1fn
FP4_LEVELS = np.concatenate([_FP4_SIZES, 0 - _FP4_SIZES])
_E4M3 = ml_dtypes.float8_e4m3fn


class Encoded(NamedTuple):
    """Blocks, and for each the relative error of storing its scale: 1 if that has become zero."""

    blocks: NDArray
    scale_errors: NDArray


# The parts of a block


def _floats(part: NDArray, dtype: str = "<f2") -> NDArray:
    return part.copy().view(dtype).astype(FLOAT32)


def _fields(part: NDArray, bits: int, run: int) -> NDArray:
    """Unpack fields of `bits`. Each `run` of bytes gives all its lowest fields first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = part.reshape(len(part), part.shape[1] // run, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(part), part.shape[1] * len(shifts))


def _five_bits(part: NDArray) -> NDArray:
    return np.asarray(_fields(part[:, 4:], 4, 16) | _fields(part[:, :4], 1, 1) << 4)


def _nibbles(codes: NDArray) -> NDArray:
    return np.asarray(codes[:, :16] & 15 | codes[:, 16:] << 4)


def _extremes(x: NDArray) -> NDArray:
    """Return each block's first value of the greatest magnitude."""
    return np.take_along_axis(x, np.abs(x).argmax(1, keepdims=True), 1)


def _inverse(scales: NDArray) -> NDArray:
    """Return the reciprocals, but zero for a scale that is stored as zero."""
    return np.where(scales.astype(np.float16) == 0, 0, 1 / scales)


def _halves(scales: NDArray) -> NDArray:
    return scales.astype("<f2").view(np.uint8)


# Each of these makes blocks of a column of scales, and a row of uint8 codes for each.


def pack_8(scales: NDArray, codes: NDArray) -> NDArray:
    return np.hstack([_halves(scales), codes])


def pack_5(scales: NDArray, codes: NDArray) -> NDArray:
    return np.hstack([_halves(scales), np.packbits(codes >> 4, 1, "little"), _nibbles(codes)])


def pack_4(scales: NDArray, codes: NDArray) -> NDArray:
    return np.hstack([_halves(scales), _nibbles(codes)])


def pack_mxfp4(scales: NDArray, codes: NDArray) -> NDArray:
    return np.hstack([(np.frexp(scales)[1] + 127).astype(np.uint8), _nibbles(codes)])


def _with_errors(x: NDArray, scales: NDArray, blocks: NDArray) -> Encoded:
    stored = scales.astype(np.float16)
    errors = np.where(stored == 0, x.any(1, keepdims=True), stored / scales - 1)
    return Encoded(blocks, errors[:, 0])


def _offset_codes(x: NDArray, zero: int) -> tuple[NDArray, NDArray]:
    """Return scales that put each extreme at code 0, and the codes, of which `zero` means 0."""
    scales = _extremes(x) / -zero
    codes = np.minimum(x * _inverse(scales) + (zero + 0.5), 2 * zero - 1)
    return scales, codes.astype(np.uint8)


# Formats with one scale for 32 values


def decode_q8_0(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * b[:, 2:].view(np.int8))


def encode_q8_0(x: NDArray) -> Encoded:
    scales = np.abs(x).max(1, keepdims=True) / 127
    fractions, wholes = np.modf(x * _inverse(scales))
    codes = wholes + np.trunc(2 * fractions)  # Ties go away from zero.
    return _with_errors(x, scales, pack_8(scales, codes.astype(np.int8).view(np.uint8)))


def decode_q5_0(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * (_five_bits(b[:, 2:]) - FLOAT32.type(16)))


def encode_q5_0(x: NDArray) -> Encoded:
    scales, codes = _offset_codes(x, 16)
    return _with_errors(x, scales, pack_5(scales, codes))


def decode_q4_0(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * (_fields(b[:, 2:], 4, 16) - FLOAT32.type(8)))


def encode_q4_0(x: NDArray) -> Encoded:
    scales, codes = _offset_codes(x, 8)
    return _with_errors(x, scales, pack_4(scales, codes))


def decode_q5_1(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * _five_bits(b[:, 4:]) + _floats(b[:, 2:4]))


def decode_q4_1(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * _fields(b[:, 4:], 4, 16) + _floats(b[:, 2:4]))


def decode_iq4_nl(b: NDArray) -> NDArray:
    return np.asarray(_floats(b[:, :2]) * IQ4_LEVELS[_fields(b[:, 2:], 4, 16)])


def _nearest(levels: NDArray, x: NDArray) -> NDArray:
    """Return the index of the nearest of some sorted levels, or at a tie of the lower."""
    return np.searchsorted((levels[:-1] + levels[1:]) / 2, x).astype(np.uint8)


def encode_iq4_nl(x: NDArray) -> Encoded:
    """Try several scales, fit each to the codes that it gives, and keep the best fit."""
    extremes = _extremes(x)
    units = np.where(extremes == 0, 0, x / extremes)
    # C has the levels for these values in a table.
    coarse = np.floor(units * 128 + 128.5) / 128 - 1
    best, scales = np.zeros((2, len(x), 1), FLOAT32)
    for trial in _IQ4_TRIALS:
        levels = IQ4_LEVELS[_nearest(IQ4_LEVELS, coarse * trial)]
        # Running sums have one order, so C finds the same scales.
        cross, square = (np.cumsum(levels * y, 1)[:, -1:] for y in (units, levels))
        is_better = (fit := cross / square * cross) > best
        best, scales = np.where(is_better, fit, best), np.where(is_better, cross / square, scales)
    scales = scales * extremes
    codes = _nearest(IQ4_LEVELS, x * _inverse(scales.astype(np.float16).astype(FLOAT32)))
    return _with_errors(x, scales, pack_4(scales, codes))


def decode_mxfp4(b: NDArray) -> NDArray:
    levels = FP4_LEVELS[_fields(b[:, 1:], 4, 16)]
    return np.asarray(np.ldexp(levels, b[:, :1].astype(np.intc) - 128))


def encode_mxfp4(x: NDArray) -> Encoded:
    largest = np.abs(x).max(1, keepdims=True)
    # As in ggml, the logarithm is a float32, which just below a power of two is a whole number.
    exponents = np.floor(np.log2(largest, dtype=np.float64).astype(FLOAT32)) + 125
    is_kept = exponents >= 0
    exponents = np.where(is_kept, exponents, 0).astype(np.intc)
    sizes = _nearest(_FP4_SIZES, np.ldexp(np.abs(x) * is_kept, 128 - exponents))
    codes = np.where((x < 0) & (sizes > 0), sizes + 8, sizes)
    blocks = pack_mxfp4(np.ldexp(1.0, exponents - 128), codes)
    errors = np.where(exponents > 252, np.inf, ~is_kept & (largest > 0))
    return Encoded(blocks, errors[:, 0])


# The K formats, whose blocks of 256 values have small integer scales under one float16


def _under_scales_and_minima(b: NDArray, codes: NDArray) -> NDArray:
    """Decode eight groups, whose scales and minima have six bits each."""
    firsts, rests = b[:, 4:12].reshape(-1, 2, 4), _fields(b[:, 12:16], 4, 4).reshape(-1, 2, 4)
    factors = np.concatenate([firsts & 63, firsts >> 6 << 4 | rests], 2)
    scales, minima = np.repeat(_floats(b[:, :4])[..., None] * factors, 32, 2).swapaxes(0, 1)
    return np.asarray(scales * codes - minima)


def decode_q4_k(b: NDArray) -> NDArray:
    return _under_scales_and_minima(b, _fields(b[:, 16:], 4, 32))


def decode_q5_k(b: NDArray) -> NDArray:
    return _under_scales_and_minima(b, _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4)


def decode_q6_k(b: NDArray) -> NDArray:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    scales = _floats(b[:, 208:]) * b[:, 192:208].view(np.int8)
    return np.asarray(np.repeat(scales, 16, 1) * (codes - FLOAT32.type(32)))


# Floats


def decode_e4m3(b: NDArray) -> NDArray:
    """A block is a float32 scale, and then any number of codes."""
    values = np.arange(256, dtype=np.uint8).view(_E4M3).astype(FLOAT32)
    return np.asarray(_floats(b[:, :4], "<f4") * values[b[:, 4:]])


def encode_e4m3(x: NDArray) -> Encoded:
    largest = np.abs(x).max(1, keepdims=True)
    is_kept = (scales := largest / 448) >= np.finfo(FLOAT32).tiny
    scales = np.where(is_kept, scales, 0)
    codes = (x / np.where(is_kept, scales, np.inf)).astype(_E4M3)
    blocks = np.hstack([scales.astype("<f4").view(np.uint8), codes.view(np.uint8)])
    errors = np.where(np.isinf(scales * 448), np.inf, ~is_kept & (largest > 0))
    return Encoded(blocks, errors[:, 0])


def decode_floats(dtype: DType, b: NDArray) -> NDArray:
    """A block is one value, which is its own scale."""
    return b.view(dtype).astype(FLOAT32)


def encode_floats(dtype: DType, x: NDArray) -> Encoded:
    stored = x.astype(dtype)
    errors = np.where(x == 0, 0, stored.astype(FLOAT32) / x - 1)
    return Encoded(stored.view(np.uint8), errors[:, 0])
