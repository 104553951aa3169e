"""Decides the form in which `load` gives each tensor, and reads it into that."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from autocast._bars import bar_class
from autocast._checkpoint import scales
from autocast._checkpoint.model_files import Checkpoint
from autocast._checkpoint.schemes import refuse_unknown_schemes
from autocast._checkpoint.tensor_file import TensorFile, unreadable
from autocast._numerics.dispatch.array import wrap
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.quantizing import quantize_rows
from autocast._numerics.formats import FLOAT32, FORMATS, BlockFormat, DType, Format, NDArray
from autocast._numerics.formats.weights import Weights

QUIET_SECONDS = 2  # A load that is over sooner shows no progress bar.


class Options(NamedTuple):
    """The arguments of `load`, checked. `keeps_float8` stands for ``weights="stored"``."""

    dtype: DType | None
    weights: Weights | None
    keeps_float8: bool
    mmap: bool

    @property
    def converts(self) -> bool:
        return self.dtype is not None or self.weights is not None or self.keeps_float8

    def cast_of(self, file: TensorFile, name: str) -> DType | None:
        """Return `dtype`, unless the tensor is stored in it."""
        return None if self.dtype is None or self.dtype == file.dtype(name) else self.dtype

    def format_of(self, file: TensorFile, name: str) -> Format | None:
        if self.weights is None or file.dtype(name).type not in FORMATS:
            return None
        return self.weights.format_of(name, file.entries[name].shape, file.entries[name].axis)


def _unscaled(
    file: TensorFile, name: str, format: Format | None, options: Options
) -> NDArray | QuantizedArray:
    entry = file.entries[name]
    if entry.format is not None and (format is None or format is entry.format):
        return file.read_blocks(name, options.mmap)
    if type(format) is BlockFormat:
        return quantize_rows(file.rows(name), format, entry.shape, name, entry.axis)
    dtype = FLOAT32 if format is not None else options.dtype if entry.shape else None
    with contextlib.suppress(OverflowError):
        return file.read(name, dtype, options.mmap)
    return file.read(name, None, options.mmap)


def _scaled(
    checkpoint: Checkpoint, name: str, scale: str, format: Format | None, options: Options
) -> NDArray | QuantizedArray:
    file = checkpoint.files[name]
    exact = [x for x in scales.E4M3_FORMATS if options.keeps_float8 or x is format]
    if exact and (kept := scales.read_as_blocks(checkpoint, name, scale, exact)) is not None:
        return kept
    if type(format) is BlockFormat:
        rows = scales.scaled_rows(checkpoint, name, scale)
        return quantize_rows(rows, format, file.entries[name].shape, name)
    asked = options.cast_of(file, name) if format is None else None
    for dtype in (FLOAT32,) if asked is None else (asked, FLOAT32):
        with contextlib.suppress(OverflowError):
            return scales.read_scaled(checkpoint, name, scale, dtype)
    raise unreadable(file.path, f"{name!r} times {scale!r} overflows float32. Use dtype='float64'")


@contextlib.contextmanager
def _progress(checkpoint: Checkpoint) -> Iterator[None]:
    entries = [file.entries[name] for name, file in checkpoint.files.items()]
    total = sum(entry.end - entry.start for entry in entries)
    if sys.stderr is None:
        yield
        return
    with bar_class()(
        desc="Loading", total=total, unit="B", unit_scale=True, miniters=1, delay=QUIET_SECONDS
    ) as bar:
        for file in checkpoint.parts:
            # A tensor that overflows its dtype is read twice.
            file.on_read = lambda size: bar.update(min(size, total - bar.n))
        yield


def load_tensors(checkpoint: Checkpoint, options: Options) -> dict[str, Any]:
    """Return what `load` does. Whatever the headers show to be wrong is raised first."""
    files = checkpoint.files
    scale_of = {name: scales.scale_of(checkpoint, name) for name in files}
    scale_names = set(scale_of.values())
    names = [name for name in files if name not in scale_names]
    for name, file in files.items():
        file.check(name)
    if options.converts:
        refuse_unknown_schemes(checkpoint)
    if options.weights is not None:
        options.weights.require_matches(names)

    @functools.cache  # Tied names get one tensor.
    def unscaled(file: TensorFile, name: str, format: Format | None) -> Any:
        return wrap(_unscaled(file, name, format, options))

    tensors = {}
    with _progress(checkpoint):
        for name in names:
            file, scale = files[name], scale_of[name]
            format = options.format_of(file, name)
            is_cast = options.cast_of(file, name) is not None
            if scale is None:
                source, axes = file.entries[name].tie or (name, ())
                tensor = unscaled(file, source, format)
                tensors[name] = tensor if [*axes] == sorted(axes) else tensor.transpose(axes)
            elif is_cast or format is not None or options.keeps_float8:
                tensors[name] = wrap(_scaled(checkpoint, name, scale, format, options))
            else:  # These codes need no conversion, so they keep their scale beside them.
                tensors |= {x: wrap(files[x].read(x, None, options.mmap)) for x in (name, scale)}
    return tensors
