"""What each error about distribution advises does mend the call. MPI's own are in test_mpi.py."""

from copy import copy

import numpy as np
import pytest

from autocast import IndexedSlices, Variable, distribute
from autocast.distribute import PerReplica, get_replica_context

SUMMED = {"synchronization": "on_read", "aggregation": "sum"}
ONE_TO_ROW_0 = IndexedSlices([1], [0])
FIRST = {"aggregation": "only_first_replica"}

# Each row has a wrong call, its message's advice, and calls that follow it, which must give True.
ADVICE = [
    (
        "s.run(lambda: reduce(np.ones(me() + 1)))",
        "Give every replica the same",
        "first(s.run(lambda: reduce(np.ones(1)))) == 2",
    ),
    (
        "s.run(lambda: me() and reduce(1))",
        "same collective calls",
        "first(s.run(lambda: reduce(me()))) == 1",
    ),
    (
        "s.run(len, (PerReplica([np.ones((1, 1)), np.ones((1, 2))]),))",
        "Only the batch axis may differ",
        "s.run(len, (PerReplica([np.ones((1, 1)), np.ones((2, 1))]),)).values == (1, 2)",
    ),
    ("rows([[1, 2]])", "made with np.asarray", "rows([np.asarray([1, 2])]) == 1"),
    ("rows(np.ones(3))", r"pass \[batch\]", "rows([np.ones(3)]) == (2, 1)"),
    ("rows(np.ones(3))", "list of batches", "rows(np.split(np.ones(6), 2)) == (2, 1)"),
    (
        "rows([(np.ones(2), np.ones(3))])",
        "a row for every example",
        "rows([(np.ones(3), np.ones(3))]) == 2",
    ),
    (
        "float(pair)",
        "strategy.reduce, gather or local_results, or pass it to strategy.run",
        "s.reduce('sum', pair) == 3",
        "s.gather(pair, 0).tolist() == [1, 2]",
        "s.local_results(pair) == (1, 2)",
        "s.run(np.sum, (pair,)).values == (1, 2)",
    ),
    ("s.run(id, (PerReplica([1] * 3),))", "one for each", "s.run(abs, (pair,)).values == (1, 2)"),
    ("s.reduce('max', pair)", "'sum' or 'mean'", "s.reduce('mean', pair) == 1.5"),
    (
        "s.run(reduce, ([1, '2'],))",
        "convert it, or leave it out",
        "first(s.run(reduce, ([1, float('2')],))) == [2, 4]",
        "first(s.run(reduce, ([1],))) == [2]",
    ),
    (
        "s.gather(s.run(lambda: np.array(me())), 0)",
        r"x\[None\]",
        "s.gather(s.run(lambda: np.array(me())[None]), 0).tolist() == [0, 1]",
    ),
    (
        "distribute.MPIStrategy(communication_dtype='e4m3')",
        "must be 'bfloat16', 'float16' or None",  # which test_mpi.py gives it
    ),
    (
        "distribute.MirroredVariable(1.0)",
        r"call autocast.Variable\(...\)",
        "type(make(1.0)) is type(s.run(Variable, (1.0,))) is distribute.MirroredVariable",
    ),
    (
        "make(1.0, synchronization='none')",
        "use 'auto', 'on_write' or 'on_read'",
        "make(1.0, synchronization='auto') == make(1.0, synchronization='on_write')",
        "make(0.0, **SUMMED) == 0",
    ),
    (
        "make(1, aggregation='mean')",
        "use a float dtype, or aggregation='sum' or 'only_first_replica'",
        "make(1, dtype='float32', aggregation='mean') == 1",
        "make(1, aggregation='sum') == make(1, **FIRST)",
    ),
    (
        "write(make([0.0]), lambda v: v.assign([me() + 1]))",
        "aggregation='sum', 'mean' or 'only_first_replica', or write outside run or in a merge",
        "write(make([0.0], aggregation='sum'), lambda v: v.assign([me() + 1])) == 3",
        "write(make([0.0], aggregation='mean'), lambda v: v.assign([me() + 1])) == 1.5",
        "write(make([0.0], **FIRST), lambda v: v.assign([me() + 1])) == 1",
        "write(make([0.0]), lambda v: merge_call(lambda _: v.assign([4]))) == 4",
        "make([0.0]).assign([4]) == 4",
    ),
    (
        "write(make([1.0], aggregation='sum'), lambda v: v.__setitem__(0, v[0] + 1))",
        "Use scatter_add",
        "write(make([1.0], aggregation='sum'), lambda v: v.scatter_add(ONE_TO_ROW_0)) == 3",
    ),
    (
        "write(make([3.0], aggregation='sum'), lambda v: v.__imul__(2))",
        "use aggregation='only_first_replica', or write outside run",
        "write(make([3.0], **FIRST), lambda v: v.__imul__(2)) == 6",
        "make([3.0], aggregation='sum').__imul__(2) == 6",
    ),
    (
        "write(make(np.int32(0), aggregation='sum'), lambda v: v.assign(2**30))",
        "make it int64",
        "write(make(np.int64(0), aggregation='sum'), lambda v: v.assign(2**30)) == 2**31",
    ),
    (
        "write(PerReplica(map(copy, [make(0, aggregation='sum')] * 2)), lambda v: v.assign(1))",
        "give them all the same variable",
        "write(copy(make(0, aggregation='sum')), lambda v: v.assign(1)) == 2",
    ),
    (
        "float(make(5.0, synchronization='on_read'))",
        "read it inside run, or use strategy.local_results",
        "s.run(float, (make(5.0, synchronization='on_read'),)).values == (5, 5)",
        "s.local_results(make(5.0, synchronization='on_read')) == (5, 5)",
    ),
    (
        "make(0.0, **SUMMED).assign_add(1)",
        "use assign, or write inside run",
        "make(0.0, **SUMMED).assign(1) == 1",
        "write(make(0.0, **SUMMED), lambda v: v.assign_add(1)) == 2",
    ),
]


@pytest.mark.parametrize("row", ADVICE, ids=lambda row: row[1])
def test_advice_works(row):
    wrong, advice, *mended = row
    s = distribute.MirroredStrategy(2)

    def make(value, **options):
        with s.scope():
            return Variable(value, **options)

    def write(variable, step):
        s.run(step, (variable,))
        return variable

    names = globals() | {
        "copy": copy,
        "s": s,
        "make": make,
        "write": write,
        "pair": PerReplica(np.array([[1], [2]])),
        "me": lambda: get_replica_context().replica_id_in_sync_group,
        "reduce": lambda value: get_replica_context().all_reduce("sum", value),
        "merge_call": lambda fn: get_replica_context().merge_call(fn),
        "first": lambda value: s.local_results(value)[0],
        "rows": lambda batches: getattr(
            lengths := s.run(len, (next(iter(s.distribute_dataset(batches))),)), "values", lengths
        ),
    }
    with pytest.raises((TypeError, ValueError, RuntimeError), match=advice):
        eval(wrong, names)
    for call in mended:
        assert eval(call, names), call
