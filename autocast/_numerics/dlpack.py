"""DLPack for narrow dtypes. NumPy knows few, so it gets integers, and the capsule is relabelled."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

CPU = (1, 0)

# DLDataTypeCode of dlpack.h, for the dtypes that NumPy does not exchange.
_UNSIGNED = 1
_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_NAMES = {code: name for name, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    """The start of DLTensor, which is also the start of DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _VersionedTensor(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: Any) -> Any:
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address)
    return _VersionedTensor.from_address(address).tensor


def export(array: NDArray[Any], **options: Any) -> Any:
    """Return ``array.__dlpack__(**options)``, whatever its dtype.

    It is of a copy if the array is read-only or has a negative stride. torch would ignore the one,
    and so write to a variable's cache, and it aborts on the other.
    """
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if options.get("copy") is False:
            raise BufferError("cannot export a read-only or reversed array in place: allow a copy")
        array = array.copy()
    if (code := _CODES.get(array.dtype.name)) is None:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
    _tensor_in(capsule).code = code
    return capsule


class _AsIntegers:
    """Offers a tensor to NumPy, with integers in place of a dtype that NumPy does not know."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.dtype_name = tensor, ""

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if (described := _tensor_in(capsule)).code in _NAMES:
            self.dtype_name, described.code = _NAMES[described.code], _UNSIGNED
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def from_dlpack(tensor: Any) -> NDArray[Any]:
    """As `np.from_dlpack`, whatever the dtype."""
    array = np.from_dlpack(offered := _AsIntegers(tensor))
    return array.view(offered.dtype_name) if offered.dtype_name else array
