"""The dtypes of the safetensors format, and how their values lie in a file."""

import ml_dtypes
import numpy as np

from autocast._numerics.formats import DType, NDArray

FLOAT4 = np.dtype(ml_dtypes.float4_e2m1fn)  # A file packs two in a byte, and NumPy only one.

DTYPES: dict[str, DType] = {
    code: np.dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F4": "float4_e2m1fn",
    }.items()
}

CODES = {dtype: code for code, dtype in DTYPES.items()}
# A value takes so many bits in a file.
BITS = {code: 8 * dtype.itemsize for code, dtype in DTYPES.items()} | {"F4": 4}
FLOAT8 = ("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ")


def pack_float4(array: NDArray) -> NDArray:
    codes = array.view(np.uint8) & 0xF
    return np.ascontiguousarray(codes[..., ::2] | codes[..., 1::2] << 4)


def unpack_float4(packed: NDArray) -> NDArray:
    values = np.empty(2 * packed.size, FLOAT4)
    codes = values.view(np.uint8)
    codes[::2], codes[1::2] = packed & 0xF, packed >> 4
    return values
