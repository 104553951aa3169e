"""Loads the C extension, and chooses its instruction set."""

import os
import shlex
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from autocast._context import errstate
from autocast._numerics.formats import FORMATS, NARROW, Format


def _register(format: Format) -> None:
    dtype = format.storage
    probes = np.array([format.max, np.nan, np.inf, -0.0]).astype(dtype)
    max_code, nan_code, inf_code, minus_zero = probes.view(f"u{dtype.itemsize}").tolist()
    bias = 1 - format.min_exponent
    encoding = (format.mantissa_bits, bias, max_code, nan_code, inf_code, minus_zero != 0)
    codes = np.arange(256 if dtype.itemsize == 1 else 0, dtype=np.uint8)
    with errstate(invalid="ignore"):
        values = codes.view(dtype).astype(np.float32)
    native.register_format(dtype, dtype.name, encoding, values.tobytes())


def _how_to_build() -> str:
    folder = Path(__file__).parents[3]
    if (folder / "setup.py").is_file() and (folder / "autocast/_numerics/csrc").is_dir():
        # An ordinary install would put the extension in a copy that Python does not import here.
        command, where = f"--editable {shlex.quote(str(folder))}", ""
    else:
        # pip would otherwise keep what is installed, or reuse the wheel that it built before.
        command = "--force-reinstall --no-deps --no-cache-dir SOURCE"
        where = ", where SOURCE is autocast's clone or git URL"
    return f"install a C compiler and Python's headers, and run `pip install {command}`{where}"


def _choose(import_error: ImportError | None) -> str:
    wanted = os.environ.get("AUTOCAST_KERNELS", "").strip().lower() or None
    choices = () if import_error else (*dict(native.instruction_sets()), "numpy")
    if choices and wanted not in (None, *choices):
        raise ValueError(f"AUTOCAST_KERNELS is {wanted!r}: unset it, or use one of {choices}")
    if wanted == "numpy":
        return wanted
    chosen = None if import_error else native.use_instruction_set(wanted)
    if chosen:
        for scalar_type in NARROW:
            _register(FORMATS[scalar_type])
        return chosen
    cause = (
        f"the C extension did not load ({import_error})" if import_error else "this CPU lacks it"
    )
    if wanted:
        raise ValueError(f"AUTOCAST_KERNELS asks for {wanted!r}, but {cause}: unset it")
    warnings.warn(
        f"autocast is running on its NumPy kernels, which are right but much slower: {cause}. "
        f"To build it, {_how_to_build()}. To do without it, set AUTOCAST_KERNELS=numpy.",
        RuntimeWarning,
        stacklevel=2,
    )
    return "numpy"


if TYPE_CHECKING:
    from autocast._numerics import _native as native

    KERNELS: str
else:
    try:
        import autocast._numerics._native as native
    except ImportError as error:
        native = None
        KERNELS = _choose(error)
    else:
        KERNELS = _choose(None)

NATIVE = KERNELS != "numpy"

__all__ = ["KERNELS", "NATIVE", "native"]
