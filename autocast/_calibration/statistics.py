"""What the products say of a variable: first its layout, and then the moments of its inputs."""

import dataclasses
import functools
import math
import threading

import numpy as np

from autocast._calibration.watching import Use
from autocast._numerics.formats import FLOAT32, NDArray
from autocast._numerics.kernels.tiles import spans

BLOCK = 32  # values, in each of the formats that are fitted
_WIDEST = 4096  # At most so many columns make up for one another's errors.
_SMALL_MOMENTS = 1 << 22  # A variable's moments may take so many values, whatever its size.
_FEWEST_ROWS = 16  # Sets are worth moments of their own if they have so many rows on average.
_PART = 1 << 21  # values of the inputs that are copied at a time


@dataclasses.dataclass(frozen=True)
class Layout:
    """A tensor as a matrix, whose columns count through `summed`, filled up to whole blocks.

    Blocks run along the last of `summed`. Rows with the same number in `sets` meet the same inputs.
    """

    shape: tuple[int, ...]
    summed: tuple[int, ...]
    sets: NDArray
    is_shared: bool = False  # whether it has other uses than those products

    @property
    def order(self) -> tuple[int, ...]:
        return *(x for x in range(len(self.shape)) if x not in self.summed), *self.summed

    @property
    def padded(self) -> tuple[int, ...]:
        """The lengths of the summed axes."""
        *outer, length = (self.shape[axis] for axis in self.summed)
        return *outer, length + -length % BLOCK

    @functools.cached_property
    def columns(self) -> NDArray:
        """The column of each place among the summed axes, when those are in the tensor's order."""
        numbers = np.arange(math.prod(self.padded)).reshape(self.padded)
        return (
            numbers[..., : self.shape[self.summed[-1]]].transpose(np.argsort(self.summed)).ravel()
        )

    @functools.cached_property
    def segments(self) -> list[slice]:
        """Ranges of columns, which are as wide as keeps their moments in step with the tensor."""
        columns, count = math.prod(self.padded), int(self.sets.max()) + 1
        widest = min(_WIDEST, max(8 * len(self.sets), _SMALL_MOMENTS // columns) // count)
        parts = spans(columns // BLOCK, max(widest // BLOCK, 1))
        return [slice(x.start * BLOCK, x.stop * BLOCK) for x in parts]

    @property
    def moment_bytes(self) -> int:
        return 4 * (int(self.sets.max()) + 1) * sum((x.stop - x.start) ** 2 for x in self.segments)


def _rows_of(shape: tuple[int, ...], summed: tuple[int, ...]) -> int:
    return math.prod(n for axis, n in enumerate(shape) if axis not in summed)


def _padding_of(length: int) -> float:
    return -length % BLOCK / length


class Survey:
    """Hears of all uses of a variable, and settles its `Layout`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.reads, self.has_other_uses = 0, False
        self.work: dict[tuple[int, ...], int] = {}  # the multiplications, by the axes summed over
        self._sets: dict[tuple[int, ...], NDArray] = {}
        self._lock = threading.Lock()

    def multiplied(self, use: Use) -> None:
        count = _rows_of(self.shape, use.summed)
        is_used = np.bincount(use.rows, minlength=count) > 0
        with self._lock:
            self.work[use.summed] = self.work.get(use.summed, 0) + use.inputs.size * len(use.rows)
            sets = self._sets.setdefault(use.summed, np.zeros(count, np.intp))
            if not is_used.all():
                sets[:] = np.unique(2 * sets + is_used, return_inverse=True)[1]

    def used_otherwise(self) -> None:
        self.has_other_uses = True

    def layout(self) -> Layout:
        """Follow the products that do most work. Blocks take the axis that is padded least."""
        summed = max(sorted(self.work), key=self.work.__getitem__, default=None)
        axes = summed or range(len(self.shape))
        axis = min(reversed(axes), key=lambda x: round(_padding_of(self.shape[x]), 1))
        if summed is None:
            return Layout(self.shape, (axis,), np.zeros(_rows_of(self.shape, (axis,)), np.intp))
        sets = self._sets[summed]
        sets = sets * (len(sets) >= _FEWEST_ROWS * (sets.max() + 1))
        return Layout(
            self.shape,
            (*(x for x in summed if x != axis), axis),
            sets,
            self.has_other_uses or len(self.work) > 1,
        )


class Moments:
    """Adds up ``inputs.T @ inputs``, for each set of rows and each segment of columns."""

    def __init__(self, layout: Layout) -> None:
        self.shape, self._layout, self._lock = layout.shape, layout, threading.Lock()
        self.sums: dict[tuple[int, int], NDArray] = {}
        self.counts = np.zeros(layout.sets.max() + 1)  # These count each set's inputs.

    def multiplied(self, use: Use) -> None:
        layout = self._layout
        if {*use.summed} != {*layout.summed}:
            return
        columns, inputs = layout.columns[use.columns], use.inputs.reshape(-1, len(use.columns))
        sets = np.unique(layout.sets[use.rows]).tolist()
        for number, segment in enumerate(layout.segments):
            own = np.flatnonzero((segment.start <= columns) & (columns < segment.stop))
            width = segment.stop - segment.start
            for span in spans(len(inputs) if own.size else 0, max(_PART // width, width // 4)):
                x = np.zeros((span.stop - span.start, width), FLOAT32)
                x[:, columns[own] - segment.start] = inputs[span, own]
                square = x.T @ x
                with self._lock:
                    for key in ((each, number) for each in sets):
                        if key in self.sums:
                            self.sums[key] += square
                        else:
                            self.sums[key] = square.copy()
        with self._lock:
            self.counts[sets] += len(inputs)

    def used_otherwise(self) -> None:
        pass
