"""Preprocessing layers that need no vocabulary. Their inputs are never cast."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._context import errstate
from autocast._numerics.formats import FLOAT32, FLOAT64, FORMATS, NDArray, storage_of
from autocast.layers import _shapes, _tokens
from autocast.layers._layer import Layer
from autocast.layers._precision import in_dtype
from autocast.layers._types import Integers, LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


_Rows = Literal["one_hot", "multi_hot", "count", "binary"]
OutputMode = Literal["int", _Rows]


class Encoder(Layer):
    _needs_exact_inputs = True
    _modes: tuple[str, ...] = ("int", "one_hot", "multi_hot", "count")

    def __init__(
        self, output_mode: str, sparse: bool = False, **options: Unpack[LayerOptions]
    ) -> None:
        super().__init__(**options)
        # Keras takes either name.
        output_mode = "multi_hot" if output_mode == "binary" else output_mode
        self.output_mode = _arguments.choice("output_mode", output_mode, self._modes)
        if sparse:
            raise ValueError("got sparse=True, but NumPy has no sparse arrays: leave it out")

    def _encoded(self, ids: NDArray, depth: int, weights: Any = None) -> NDArray:
        """Encode int64 categories. A negative one counts for nothing."""
        if self.output_mode == "int":
            dtype = storage_of(self.dtype)
            if dtype.kind in "iu" and depth - 1 > np.iinfo(dtype).max:
                raise ValueError(
                    f"layer {self.name!r} has {depth} categories, too many for {dtype}: leave its "
                    "dtype out, for int64"
                )
            return ids.astype(dtype) if dtype.kind in "iu" else ids
        if self.output_mode == "one_hot" and ids.ndim == 1:
            ids = ids[:, None]
        if ids.ndim > 1:
            self._require_shape(ids.shape, (None, 1 if self.output_mode == "one_hot" else None))
        rows = np.atleast_2d(ids)
        counts = rows >= 0
        places = (np.arange(len(rows))[:, None] * depth + rows)[counts]
        weights = None if weights is None else np.reshape(weights, rows.shape)[counts]
        totals = np.bincount(places, weights, len(rows) * depth).reshape(*ids.shape[:-1], depth)
        dtype = storage_of(self.compute_dtype)
        totals = np.minimum(totals, 1) if "hot" in self.output_mode else totals
        return in_dtype(totals, dtype) if dtype.type in FORMATS else totals.astype(dtype)


class CategoryEncoding(Encoder):
    """Encodes whole numbers as rows. In a call, any other value is a ValueError.

    With "count", ``layer(x, count_weights=w)`` counts each value for its weight.

    Parameters
    ----------
    num_tokens
        The values run from 0 to ``num_tokens - 1``. It must be given.
    output_mode
        "one_hot" gives a row for each value of a vector or a column. "multi_hot" and "count" give
        a row for each sample, which is the last axis.
    sparse
        It must be false.
    **options
        As for `Layer`.
    """

    _modes = Encoder._modes[1:]

    def __init__(
        self,
        num_tokens: int | None = None,
        output_mode: _Rows = "multi_hot",
        *,
        sparse: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(output_mode, sparse, **options)
        if num_tokens is None:
            raise ValueError("CategoryEncoding needs num_tokens: give the number of categories")
        self.num_tokens = _arguments.integer("num_tokens", num_tokens)

    def call(self, inputs: NDArray, count_weights: npt.ArrayLike | None = None) -> NDArray:
        ids = _tokens.as_integers(inputs)
        if (outside := np.asarray((ids < 0) | (ids >= self.num_tokens))).any():
            raise ValueError(
                f"layer {self.name!r} expects values from 0 to {self.num_tokens - 1}, got "
                f"{ids[outside][0]}: give it a num_tokens above the largest, and number from 0"
            )
        if count_weights is not None:
            if self.output_mode != "count":
                raise ValueError(
                    f"got count_weights in output_mode={self.output_mode!r}: use 'count'"
                )
            count_weights = in_dtype(count_weights, FLOAT64)
            self._require_shape(count_weights.shape, ids.shape, "count_weights")
        return self._encoded(ids, self.num_tokens, count_weights)


class Discretization(Encoder):
    """Puts numbers into bins. A number's bin is how many boundaries are at most it.

    NaN goes to the last bin.

    Parameters
    ----------
    bin_boundaries
        Rising numbers.
    num_bins
        Give this in their place, and call `adapt`.
    epsilon
        Makes no difference, since `adapt` finds exact quantiles.
    output_mode, sparse
        "int" gives the bins' numbers, as int64 unless the layer has an integer ``dtype``. The rest
        is as for `CategoryEncoding`.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If both or neither of `bin_boundaries` and `num_bins` are given, or the boundaries do
        not rise.
    """

    def __init__(
        self,
        bin_boundaries: npt.ArrayLike | None = None,
        num_bins: int | None = None,
        epsilon: float = 0.01,
        output_mode: OutputMode = "int",
        *,
        sparse: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(output_mode, sparse, **options)
        if (bin_boundaries is None) == (num_bins is None):
            raise ValueError("Discretization takes bin_boundaries or num_bins: give one of them")
        _arguments.number("epsilon", epsilon, "[0, 1]")
        self.num_bins = None if num_bins is None else _arguments.integer("num_bins", num_bins)
        self._set_tables({} if bin_boundaries is None else {"bin_boundaries": bin_boundaries})

    @property
    def bin_boundaries(self) -> list[float] | None:
        """The boundaries, or None before `adapt`."""
        return None if self._boundaries is None else self._boundaries.tolist()

    def _tables(self) -> dict[str, NDArray]:
        return {} if self._boundaries is None else {"bin_boundaries": self._boundaries}

    def _set_tables(self, tables: Mapping[str, Any]) -> None:
        found = _tokens.as_numbers(tables["bin_boundaries"]).astype(FLOAT64) if tables else None
        if found is not None and (
            found.ndim != 1 or np.isnan(found).any() or (found[1:] < found[:-1]).any()
        ):
            raise ValueError(f"bin_boundaries must be rising numbers, got {found}: sort them")
        if found is not None and self.num_bins not in (None, len(found) + 1):
            raise ValueError(f"got boundaries for {len(found) + 1} bins, not {self.num_bins}")
        self._boundaries: NDArray | None = found

    def adapt(
        self,
        data: npt.ArrayLike | Iterable[npt.ArrayLike],
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Choose the boundaries that share out `data` evenly, NaN aside.

        This holds all the data in memory.

        Parameters
        ----------
        data
            An array, a list, or an iterable of batches. Under MPI, give every rank the same.
        batch_size, steps
            Read only `steps` batches. Those of an array have `batch_size` rows, 32 by default.

        Raises
        ------
        ValueError
            If the layer was given its boundaries, or `data` has no numbers.
        TypeError
            If `data` is a dict, or holds anything but numbers.
        """
        if self.num_bins is None:
            raise ValueError(
                "this layer was given its bin_boundaries: make it with num_bins to adapt"
            )
        parts = [_tokens.as_numbers(x).ravel() for x in _tokens.parts_of(data, batch_size, steps)]
        values = np.concatenate([[], *parts], dtype=FLOAT64, casting="unsafe")
        if not (values := values[~np.isnan(values)]).size:
            raise ValueError("got no numbers to adapt to: give some data")
        levels = np.arange(1, self.num_bins) / self.num_bins
        self._set_tables({"bin_boundaries": np.quantile(values, levels, method="inverted_cdf")})

    def call(self, inputs: NDArray) -> NDArray:
        values, boundaries = _tokens.as_numbers(inputs), self._boundaries
        if boundaries is None and _shapes.TRIAL.get() is None:
            raise _shapes.NotAdapted(f"layer {self.name!r} has no boundaries: call its adapt first")
        if boundaries is None:
            boundaries = np.zeros((self.num_bins or 1) - 1)
        # So that a float32 which is written like a boundary lies on it.
        dtype = FLOAT32 if values.dtype.type in FORMATS and values.itemsize <= 4 else FLOAT64
        with errstate(over="ignore"):
            ids = np.searchsorted(boundaries.astype(dtype), values.astype(dtype), "right")
        return self._encoded(np.asarray(ids, np.int64), len(boundaries) + 1)


class Hashing(Encoder):
    """Puts strings, and integers as decimal text, into the bins that Keras does.

    It takes lists, and arrays of integers, str, bytes or objects. Any other value is a TypeError.

    Parameters
    ----------
    num_bins
        The number of categories.
    mask_value
        Gets bin 0 to itself.
    salt
        One or two integers, as a key for SipHash-2-4. Without it, the hash is FarmHash's
        Fingerprint64.
    output_mode, sparse
        "int" gives the bins' numbers, as int64 unless the layer has an integer ``dtype``. The rest
        is as for `CategoryEncoding`.
    **options
        As for `Layer`.

    Raises
    ------
    ImportError
        If pyfarmhash is missing, or with a salt siphashc.
    """

    def __init__(
        self,
        num_bins: int | None,
        mask_value: str | bytes | int | None = None,
        salt: Integers | None = None,
        output_mode: OutputMode = "int",
        *,
        sparse: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(output_mode, sparse, **options)
        if num_bins is None:
            raise ValueError("Hashing needs num_bins: give the number of bins")
        self.num_bins, self.mask_value = _arguments.integer("num_bins", num_bins), mask_value
        self.salt = None
        if salt is not None:
            pair = salt if isinstance(salt, tuple | list) else (salt, salt)
            if len(pair) != 2:
                raise ValueError(f"salt must be one integer or two, got {salt!r:.60}")
            self.salt = [_arguments.integer("salt", x, -(2**63)) % 2**64 for x in pair]
        self._mask_text = None if mask_value is None else _hashable(mask_value)
        self._hash_function()

    def _hash_function(self) -> Any:
        if self.salt is None:
            return _arguments.optional_module("farmhash", "pyfarmhash", "Hashing").fingerprint64
        siphash = _arguments.optional_module("siphashc", "siphashc", "Hashing with a salt").siphash
        key = struct.pack("<QQ", *self.salt)
        return lambda data: siphash(key, data)

    def call(self, inputs: NDArray) -> NDArray:
        array, function = _tokens.as_array(inputs), self._hash_function()
        ids = np.zeros(array.shape, np.int64)
        if _shapes.TRIAL.get() is None:
            masks = self._mask_text is not None and self.num_bins > 1
            ids.flat[:] = [
                0 if data == self._mask_text else masks + function(data) % (self.num_bins - masks)
                for data in map(_hashable, array.ravel().tolist())
            ]
        return self._encoded(ids, self.num_bins)


def _hashable(token: Any) -> bytes:
    if isinstance(token, int | np.integer) and not isinstance(token, bool):
        return b"%d" % token
    if not isinstance(token, str | bytes):
        raise TypeError(f"can hash only strings and integers, got {token!r:.60}: convert it first")
    return token if isinstance(token, bytes) else _tokens.as_bytes(token)
