"""Layers that number the tokens of a vocabulary."""

from __future__ import annotations

import codecs
import collections
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

import numpy as np
import numpy.typing as npt

from autocast import _arguments
from autocast._numerics.formats import FLOAT64, NDArray
from autocast.layers import _shapes, _tokens, _vocabulary_file
from autocast.layers._encoding import Encoder, OutputMode
from autocast.layers._types import LayerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack


_Token = TypeVar("_Token")


def _as_weights(idf_weights: Any) -> NDArray | None:
    if idf_weights is None:
        return None
    weights = _tokens.as_numbers(idf_weights).astype(FLOAT64)
    if not (finite := np.isfinite(weights)).all():
        raise ValueError(f"idf_weights must be finite, got {weights[~finite][0]}: replace it")
    return weights


class _IndexLookup(Encoder, Generic[_Token]):
    """The numbers go to the mask token, the slots for unknown tokens, and then the vocabulary.

    Parameters
    ----------
    max_tokens
        The most numbers there can be, the special ones included.
    num_oov_indices
        How many slots unknown tokens are spread over. With none, such a token is a ValueError.
    mask_token
        Gets the number 0 in "int" mode, and counts for nothing in the others.
    oov_token
        Stands for the unknown tokens in `get_vocabulary` and with `invert`.
    vocabulary, idf_weights
        As for `set_vocabulary`; or else call `adapt`.
    invert
        Take numbers to tokens.
    output_mode, sparse
        "int" gives the numbers, as int64 unless the layer has an integer ``dtype``. "tf_idf" gives
        the counts times `idf_weights`. The rest is as for `CategoryEncoding`.
    pad_to_max_tokens
        Give rows of `max_tokens` values, however small the vocabulary.
    **options
        As for `Layer`.

    Raises
    ------
    ValueError
        If `invert` comes without "int", or `pad_to_max_tokens` with "int" or without `max_tokens`.
        A call raises it too, until the layer has a vocabulary.
    """

    _modes = (*Encoder._modes, "tf_idf")
    encoding = "utf-8"

    def __init__(
        self,
        max_tokens: int | None,
        num_oov_indices: int,
        mask_token: Any,
        oov_token: Any,
        vocabulary: Any,
        idf_weights: npt.ArrayLike | None,
        invert: bool,
        output_mode: str,
        pad_to_max_tokens: bool,
        sparse: bool,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(output_mode, sparse, **options)
        self.num_oov_indices = _arguments.integer("num_oov_indices", num_oov_indices, 0)
        (self.oov_token,) = self._as_tokens([oov_token])
        self.mask_token = None if mask_token is None else self._as_tokens([mask_token])[0]
        self.invert = _arguments.flag("invert", invert)
        self.pad_to_max_tokens = _arguments.flag("pad_to_max_tokens", pad_to_max_tokens)
        masks = [self.mask_token] * (mask_token is not None and self.output_mode == "int")
        self._special: tuple[Any, ...] = (*masks, *[self.oov_token] * self.num_oov_indices)
        self.max_tokens = None
        if max_tokens is not None:
            self.max_tokens = _arguments.integer(
                "max_tokens", max_tokens, max(len(self._special) + 1, 2)
            )
        if self.invert and self.output_mode != "int":
            raise ValueError(f"got invert=True with output_mode={output_mode!r}: use 'int'")
        if self.pad_to_max_tokens and (max_tokens is None or self.output_mode == "int"):
            raise ValueError(
                f"got pad_to_max_tokens with max_tokens={max_tokens} and output_mode="
                f"{output_mode!r}: give max_tokens, and an output_mode other than 'int'"
            )
        if vocabulary is None and idf_weights is not None:
            raise ValueError("got idf_weights with no vocabulary: give both, or call adapt")
        self._vocabulary: _Vocabulary | None = None
        if vocabulary is not None:
            self.set_vocabulary(vocabulary, idf_weights)

    # What differs between strings and integers

    def _as_tokens(self, values: Any) -> list[Any]:
        raise NotImplementedError

    def _parsed(self, line: str) -> Any:
        return line

    def _rank_key(self, token: Any) -> Any:
        return token

    def _hash(self, token: Any) -> int:
        raise NotImplementedError

    def _packed(self, tokens: list[Any]) -> dict[str, NDArray]:
        raise NotImplementedError

    def _unpacked(self, tables: Mapping[str, NDArray]) -> list[Any]:
        raise NotImplementedError

    # The vocabulary

    def get_vocabulary(self, include_special_tokens: bool = True) -> list[_Token]:
        """Return the tokens in the order of their numbers.

        Parameters
        ----------
        include_special_tokens
            Begin with the mask token and the unknown ones, so that a token's index is its number.
        """
        tokens = self._vocabulary.tokens if self._vocabulary else []
        return [*self._special, *tokens] if include_special_tokens else list(tokens)

    @property
    def idf_weights(self) -> NDArray | None:
        """For "tf_idf", a weight for each token of `get_vocabulary`."""
        weights = self._vocabulary and self._vocabulary.weights
        return None if weights is None else np.array(weights)

    def vocabulary_size(self) -> int:
        """Return how many numbers there are, the special ones included."""
        return len(self._special) + (len(self._vocabulary.tokens) if self._vocabulary else 0)

    def _read(self, path: str | os.PathLike[str]) -> list[Any]:
        lines = _vocabulary_file.read_lines(_arguments.path("vocabulary", path), self.encoding)
        tokens = []
        for number, line in enumerate(lines, 1):
            try:
                if not line and line not in self._special:
                    raise ValueError("it is blank")
                tokens.append(self._parsed(line))
            except ValueError as error:
                raise ValueError(
                    f"line {number} of '{path}' is not a token ({error}): mend or remove that line"
                ) from None
        return tokens

    def set_vocabulary(
        self,
        vocabulary: Iterable[_Token | bytes] | str | os.PathLike[str],
        idf_weights: npt.ArrayLike | None = None,
    ) -> None:
        """Replace the tokens.

        Parameters
        ----------
        vocabulary
            The tokens in order, which may begin with the special ones, or a file with one on each
            line. A byte-order mark, the kind of line ending and final blank lines make no
            difference. Spaces are part of a token, with a warning if they end it.
        idf_weights
            For "tf_idf", a weight for each. Unknown tokens get their mean, unless they are listed.

        Raises
        ------
        ValueError
            If there are no tokens or more than `max_tokens` allows, one is repeated or special, a
            line is not a token, or the weights do not fit the tokens and `output_mode`.
        TypeError
            If `vocabulary` is a set, or a token has the wrong type.
        """
        if isinstance(vocabulary, set | frozenset):
            raise TypeError("a set has no order: pass the vocabulary as a list, such as sorted(it)")
        if isinstance(vocabulary, str | os.PathLike):
            vocabulary = self._read(vocabulary)
        tokens = self._as_tokens(_listed(vocabulary))
        if (idf_weights is None) == (self.output_mode == "tf_idf"):
            raise ValueError("idf_weights go with output_mode='tf_idf': give both or neither")
        weights = _as_weights(idf_weights)
        if weights is not None and weights.shape != (len(tokens),):
            raise ValueError(
                f"got idf_weights of shape {weights.shape} for {len(tokens)} tokens: give one each"
            )
        if tuple(tokens[: len(self._special)]) == self._special:
            tokens = tokens[len(self._special) :]
        self._install(tokens, weights)

    def _install(self, tokens: list[Any], weights: NDArray | None) -> None:
        size, counts = len(self._special) + len(tokens), collections.Counter(tokens)
        if not tokens:
            raise ValueError("the vocabulary is empty: give at least one ordinary token")
        if len(counts) < len(tokens):
            raise ValueError(
                f"the vocabulary has {counts.most_common(1)[0][0]!r:.60} more than once: keep the "
                "first of each, with list(dict.fromkeys(tokens))"
            )
        if self.mask_token in counts or (self.invert and self.oov_token in counts):
            raise ValueError(
                f"the vocabulary has a special token among the others: leave those out, or begin "
                f"it with {list(self._special)}"
            )
        if size > (self.max_tokens or size):
            raise ValueError(
                f"the vocabulary needs {size} numbers, but max_tokens is {self.max_tokens}: raise "
                "that, or leave it out"
            )
        if weights is not None and len(weights) < size:
            weights = np.concatenate([np.full(size - len(weights), weights.mean()), weights])
        numbers = dict(zip(tokens, itertools.count(len(self._special))))
        if self.mask_token is not None:
            numbers[self.mask_token] = 0 if self.output_mode == "int" else -1
        self._vocabulary = _Vocabulary(tokens, numbers, weights)

    def adapt(
        self,
        data: npt.ArrayLike | Iterable[npt.ArrayLike],
        batch_size: int | None = None,
        steps: int | None = None,
    ) -> None:
        """Replace the tokens by the commonest ones in `data`. Of equals, the greatest comes first.

        For "tf_idf" each row is a document, and a weight is ``log(1 + rows / (1 + rows with it))``.

        Parameters
        ----------
        data
            An array, a list, or an iterable of batches. Under MPI, give every rank the same.
        batch_size, steps
            Read only `steps` batches. Those of an array have `batch_size` rows, 32 by default.

        Raises
        ------
        ValueError
            If `data` has no ordinary token.
        TypeError
            If `data` is a dict, or a token has the wrong type.
        """
        counts: collections.Counter[Any] = collections.Counter()
        document_counts: collections.Counter[Any] = collections.Counter()
        documents = 0
        for part in _tokens.parts_of(data, batch_size, steps):
            counts.update(tokens := self._as_tokens(part))
            if self.output_mode == "tf_idf":
                width, count = part.shape[-1], int(np.prod(part.shape[:-1]))
                documents += count
                for row in range(count):
                    document_counts.update(set(tokens[row * width : (row + 1) * width]))
        del counts[self.mask_token], counts[self.oov_token]
        tokens = sorted(counts, key=lambda x: (counts[x], self._rank_key(x)), reverse=True)
        tokens = tokens[: self.max_tokens and self.max_tokens - len(self._special)]
        weights = np.log1p(documents / (1 + np.array([document_counts[x] for x in tokens], float)))
        self._install(tokens, weights if self.output_mode == "tf_idf" else None)

    def _slots(self) -> list[int]:
        """Return how many numbers go to the mask token, and how many to unknown tokens."""
        return [len(self._special) - self.num_oov_indices, self.num_oov_indices]

    def _tables(self) -> dict[str, NDArray]:
        if (vocabulary := self._vocabulary) is None:
            return {}
        tables = self._packed(vocabulary.tokens) | {"slots": np.array(self._slots())}
        return (
            tables if vocabulary.weights is None else tables | {"idf_weights": vocabulary.weights}
        )

    def _set_tables(self, tables: Mapping[str, Any]) -> None:
        if not tables:
            self._vocabulary = None
            return
        tokens, weights = self._unpacked(tables), _as_weights(tables.get("idf_weights"))
        size = len(self._special) + len(tokens)
        shape = (size,) if self.output_mode == "tf_idf" else None
        if tables["slots"].tolist() != self._slots() or getattr(weights, "shape", None) != shape:
            raise ValueError("it was saved with other special tokens, or another output_mode")
        self._install(tokens, weights)

    # Looking up

    def _unknown(self, token: Any) -> int:
        if not (slots := self.num_oov_indices):
            raise ValueError(
                f"layer {self.name!r} got {token!r:.60}, which is not in its vocabulary: add it, "
                "or make the layer with num_oov_indices=1"
            )
        return len(self._special) - slots + (self._hash(token) % slots if slots > 1 else 0)

    def call(self, inputs: NDArray) -> NDArray:
        array, vocabulary = _tokens.as_array(inputs), self._vocabulary
        is_trial, ids = _shapes.TRIAL.get() is not None, np.zeros(array.shape, np.int64)
        has_shape = self.output_mode == "int" or self.pad_to_max_tokens
        if vocabulary is None and not (is_trial and has_shape):
            raise _shapes.NotAdapted(
                f"layer {self.name!r} has no vocabulary: call its adapt or set_vocabulary first"
            )
        if self.invert:
            ids = _tokens.as_integers(array)
            table = np.array([*self.get_vocabulary(), self.oov_token])
            return table[np.where((ids < 0) | (ids >= len(table)), -1, ids)]
        if vocabulary and not is_trial:
            numbers = vocabulary.numbers
            ids.flat[:] = [
                numbers[x] if x in numbers else self._unknown(x) for x in self._as_tokens(array)
            ]
        depth = (
            self.max_tokens
            if self.max_tokens and self.pad_to_max_tokens
            else self.vocabulary_size()
        )
        weights = None if not vocabulary or vocabulary.weights is None else vocabulary.weights[ids]
        return self._encoded(ids, depth, weights)


def _listed(vocabulary: Any) -> Any:
    return vocabulary if hasattr(vocabulary, "shape") else list(vocabulary)


class _Vocabulary:
    """Not a nest, so a layer does not search it for weights."""

    def __init__(self, tokens: list[Any], numbers: dict[Any, int], weights: NDArray | None) -> None:
        self.tokens, self.numbers, self.weights = tokens, numbers, weights


class StringLookup(_IndexLookup[str]):
    """Numbers the strings in a list, or in an array of str, bytes or objects.

    Bytes, and a vocabulary file, are read in `encoding`. Several slots for unknown tokens need
    pyfarmhash, and are an ImportError without it.
    """

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: str | None = None,
        oov_token: str = "[UNK]",
        vocabulary: Iterable[str | bytes] | str | os.PathLike[str] | None = None,
        *,
        idf_weights: npt.ArrayLike | None = None,
        invert: bool = False,
        output_mode: OutputMode | Literal["tf_idf"] = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        encoding: str = "utf-8",
        **options: Unpack[LayerOptions],
    ) -> None:
        self.encoding = codecs.lookup(encoding).name
        tokens = max_tokens, num_oov_indices, mask_token, oov_token, vocabulary, idf_weights
        super().__init__(*tokens, invert, output_mode, pad_to_max_tokens, sparse, **options)
        if self.num_oov_indices > 1:
            self._hash("")

    def _as_tokens(self, values: Any) -> list[Any]:
        return [
            _tokens.as_text(x, self.encoding) for x in _tokens.as_array(values).ravel().tolist()
        ]

    def _rank_key(self, token: Any) -> Any:
        return _tokens.as_bytes(token)

    def _hash(self, token: Any) -> int:
        farmhash = _arguments.optional_module("farmhash", "pyfarmhash", "num_oov_indices above 1")
        return int(farmhash.fingerprint64(_tokens.as_bytes(token)))

    def _packed(self, tokens: list[Any]) -> dict[str, NDArray]:
        encoded = [*map(_tokens.as_bytes, tokens)]
        return {
            "text": np.frombuffer(b"".join(encoded), np.uint8),
            "lengths": np.array([*map(len, encoded)], np.int64),
        }

    def _unpacked(self, tables: Mapping[str, NDArray]) -> list[Any]:
        text = tables["text"].tobytes()
        lengths = _tokens.as_integers(tables["lengths"]).ravel().tolist()
        if min(lengths, default=0) < 0 or sum(lengths) != len(text):
            raise ValueError("the lengths of its tokens do not fit their text")
        ends = itertools.accumulate(lengths, initial=0)
        return [_tokens.as_text(text[start:end]) for start, end in itertools.pairwise(ends)]


class IntegerLookup(_IndexLookup[int]):
    """Numbers integers. An unknown one goes to the slot ``value % num_oov_indices``."""

    def __init__(
        self,
        max_tokens: int | None = None,
        num_oov_indices: int = 1,
        mask_token: int | None = None,
        oov_token: int = -1,
        vocabulary: Iterable[int] | str | os.PathLike[str] | None = None,
        *,
        idf_weights: npt.ArrayLike | None = None,
        invert: bool = False,
        output_mode: OutputMode | Literal["tf_idf"] = "int",
        pad_to_max_tokens: bool = False,
        sparse: bool = False,
        **options: Unpack[LayerOptions],
    ) -> None:
        tokens = max_tokens, num_oov_indices, mask_token, oov_token, vocabulary, idf_weights
        super().__init__(*tokens, invert, output_mode, pad_to_max_tokens, sparse, **options)

    def _as_tokens(self, values: Any) -> list[Any]:
        return _tokens.as_integers(values).ravel().tolist()

    def _parsed(self, line: str) -> Any:
        return int(line)

    def _hash(self, token: Any) -> int:
        return int(token)

    def _packed(self, tokens: list[Any]) -> dict[str, NDArray]:
        return {"tokens": np.array(tokens, np.int64)}

    def _unpacked(self, tables: Mapping[str, NDArray]) -> list[Any]:
        return self._as_tokens(tables["tokens"])
