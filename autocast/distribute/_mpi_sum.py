"""Sums arrays over MPI ranks, a bucket at a time.

Each rank owns one shard of a bucket. It receives that shard from every other rank, adds them in
rank order, and sends the total to all. So the sum is float32's whatever is sent, every rank gets
the same bits, and what a rank sends and holds does not grow with their number.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from mpi4py import MPI

from autocast._context import errstate
from autocast._numerics.dispatch.rounding import widen
from autocast._numerics.formats import DType, NDArray
from autocast._numerics.kernels.conversion import convert
from autocast.distribute._collectives import add_up, sum_dtype
from autocast.distribute._mpi_wire import encodings

Wait = Callable[[MPI.Request], None]

_BUCKET_BYTES = 1 << 22


def _buckets(parts: Sequence[tuple[NDArray, float]], flat: NDArray) -> Iterator[NDArray]:
    """Copy arrays into `flat`, scaled, and yield each bucket while it is still in the cache."""
    capacity = _BUCKET_BYTES // flat.itemsize
    filled = 0
    for array, scale in parts:
        values = array.reshape(-1)
        while values.size:
            count = min(values.size, capacity - filled % capacity)
            flat[filled : filled + count], values = values[:count], values[count:]
            if scale != 1:
                flat[filled : filled + count] *= scale
            filled += count
            if filled % capacity == 0 or filled == flat.size:
                yield flat[(filled - 1) // capacity * capacity : filled]


def _sum_bucket(comm: MPI.Intracomm, wait: Wait, bucket: NDArray, mean: bool) -> bool:
    """Replace `bucket` with its sum. Return whether this rank's shard overflowed."""
    ranks, rank, size = range(comm.size), comm.rank, bucket.itemsize
    edges = [bucket.size * r // comm.size for r in range(comm.size + 1)]
    own = slice(edges[rank], edges[rank + 1])
    starts = [edge * size for edge in edges[:-1]]
    counts = [(stop - start) * size for start, stop in itertools.pairwise(edges)]
    received = np.empty((comm.size, own.stop - own.start), bucket.dtype)

    # The data is sent as bytes because MPI has no dtype for bfloat16 or float8.
    sending = [0 if r == rank else counts[r] for r in ranks]
    receiving = [0 if r == rank else counts[rank] for r in ranks]
    rows = [r * counts[rank] for r in ranks]
    wait(
        comm.Ialltoallv(
            [bucket.view(np.uint8), (sending, starts), MPI.BYTE],
            [received.reshape(-1).view(np.uint8), (receiving, rows), MPI.BYTE],
        )
    )
    parts = list(received)
    # Ranks 0 and 1 can sum in place, because the first addition reads both before it writes.
    if rank < 2:
        parts[rank] = bucket[own]
    else:
        received[rank] = bucket[own]
    overflowed = add_up(parts, mean, bucket[own])
    wait(comm.Iallgatherv(MPI.IN_PLACE, [bucket.view(np.uint8), (counts, starts), MPI.BYTE]))
    return overflowed


def all_sum(
    comm: MPI.Intracomm, wait: Wait, arrays: Sequence[NDArray], mean: bool, wire_dtype: DType | None
) -> tuple[list[NDArray], bool]:
    """Return the sums or means, and whether anything overflowed on this rank.

    With `wire_dtype`, float32 arrays travel in 16 bits.
    """
    sent_as = encodings(comm, wait, arrays, mean, wire_dtype)
    groups: dict[tuple[DType, DType | None], list[int]] = {}
    for i, array in enumerate(arrays):
        groups.setdefault((sum_dtype(array.dtype, mean), sent_as[i].dtype), []).append(i)

    totals, overflowed = list(arrays), False
    for (dtype, narrow_dtype), members in groups.items():
        # The results share one allocation, because only a large one gets huge pages.
        flat = np.empty(sum(arrays[i].size for i in members), dtype)
        for bucket in _buckets([(arrays[i], sent_as[i].scale) for i in members], flat):
            if narrow_dtype is not None:
                narrow, too_large = convert(bucket, narrow_dtype)
                overflowed |= _sum_bucket(comm, wait, narrow, mean) | too_large
                bucket[...] = widen(narrow)
            else:
                overflowed |= _sum_bucket(comm, wait, bucket, mean)
        start = 0
        for i in members:
            totals[i] = flat[start : start + arrays[i].size].reshape(arrays[i].shape)
            start += arrays[i].size
            if sent_as[i].scale != 1:
                with errstate(under="ignore"):
                    totals[i] /= sent_as[i].scale
    return totals, overflowed
