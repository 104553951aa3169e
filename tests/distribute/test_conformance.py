"""What every strategy does.

test_mpi.py runs this file again on each rank of an mpiexec job, with MPIStrategy alone.
"""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import (
    BF16,
    COPIERS,
    E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    adopt,
    assert_same,
    astype,
    peak_bytes,
    plain,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
    shapes,
    wrapper,
)

import autocast
from autocast import AutoCastVariable, IndexedSlices, Variable, cast, distribute
from autocast.distribute import PerReplica, get_replica_context, get_strategy

MPI_FOLDER = os.environ.get("AUTOCAST_TEST_MPI_FOLDER")
if MPI_FOLDER:
    SEVERAL = ALL = [distribute.MPIStrategy()]
else:
    SEVERAL = [*map(distribute.MirroredStrategy, (2, 3)), distribute.CentralStorageStrategy(2)]
    ALL = [get_strategy(), distribute.OneDeviceStrategy(), distribute.MirroredStrategy(1), *SEVERAL]
on_all = pytest.mark.parametrize("strategy", ALL, ids=repr)
on_several = pytest.mark.parametrize("strategy", SEVERAL, ids=repr)


def me():
    return get_replica_context().replica_id_in_sync_group


def own_values(strategy, function):
    """Return what `function` gives on each replica, those of other ranks too, stacked."""
    return strategy.gather(strategy.run(lambda: plain(function()).copy()[None]), 0)


def copies(strategy, variable):
    return own_values(strategy, variable.numpy).tolist()


def make(strategy, value=10.0, **options):
    with strategy.scope():
        return wrapper(value, **options)


@pytest.fixture
def path(tmp_path, request):
    """A path that is the same on all ranks."""
    return os.path.join(MPI_FOLDER or tmp_path, request.node.originalname)


# Strategies


@on_all
def test_contexts(strategy):
    count, default = strategy.num_replicas_in_sync, get_strategy()
    outside = get_replica_context()
    assert (outside.replica_id_in_sync_group, outside.num_replicas_in_sync) == (0, 1)
    assert outside.all_reduce("sum", outside) is outside
    with strategy.scope(), strategy.scope():
        assert get_strategy() is strategy
        assert (get_replica_context() is None) == (strategy is not default)
        facts = own_values(
            strategy,
            lambda: [me(), get_replica_context().num_replicas_in_sync, get_strategy() is strategy],
        )
    assert facts.tolist() == [[i, count, 1] for i in range(count)]
    assert get_strategy() is default


@on_several
def test_misplaced_calls(strategy):
    other, v = distribute.OneDeviceStrategy(), make(strategy)
    for call in (
        lambda: strategy.run(int),
        lambda: strategy.scope().__enter__(),
        v.read_value,
        lambda: v.assign(1),
    ):
        with other.scope(), pytest.raises(RuntimeError, match="another strategy"):
            call()
    for call in (
        lambda: strategy.run(int),
        lambda: strategy.scope().__enter__(),
        lambda: strategy.reduce("mean", 1.0),
        lambda: strategy.gather(np.ones(1), 0),
    ):
        with pytest.raises(RuntimeError, match="inside a replica"):
            strategy.run(call)


@on_several
def test_run_splits_arguments_and_regroups_results(strategy):
    count, shared, v = strategy.num_replicas_in_sync, object(), make(strategy)

    def step(x, *, nest):
        assert x == nest["x"][0] == me()
        assert nest["v"] is v
        return {"own": [np.array([x])], "shared": nest["shared"], "none": None}

    x = PerReplica(range(count))
    result = strategy.run(step, (x,), {"nest": {"x": [x], "shared": shared, "v": v}})
    assert (result["shared"], result["none"], type(result["own"][0])) == (shared, None, PerReplica)
    assert strategy.gather(result, 0)["own"][0].tolist() == [*range(count)]
    local = strategy.local_results(result)
    assert len(local) == (1 if MPI_FOLDER else count)
    assert local[0]["shared"] is shared
    assert strategy.local_results(shared) == (shared,)
    with pytest.raises(TypeError, match=r"strategy\.reduce"):
        np.mean(result["own"][0])
    with pytest.raises(ValueError, match="one for each"):
        strategy.run(int, (PerReplica(range(count + 1)),))


@on_all
@given(scope_dtypes, scope_dtypes)
def test_the_callers_scope_reaches_every_replica(strategy, dtype, inner):
    v = make(strategy, 1.001)

    def step():
        with scope(inner):
            merged = get_replica_context().merge_call(lambda _: str(autocast.current_dtype()))
        # The default strategy's replica is whoever calls, so its merge_call is a plain call.
        assert merged == str(inner if strategy is ALL[0] and not MPI_FOLDER else dtype)
        assert_same(v.read_value(), astype(np.float32(1.001), F32 if dtype is None else dtype))
        return np.geterr()["divide"] == "ignore"

    with scope(dtype), np.errstate(divide="ignore"):
        assert own_values(strategy, step).all()


@on_several
def test_merge_call(strategy):
    calls, count = [], strategy.num_replicas_in_sync

    def merge(given, ids, *, same):
        calls.append((given, get_replica_context(), same))
        return given.reduce("sum", ids), PerReplica(10 * i for i in range(count))

    def step():
        return get_replica_context().merge_call(merge, (np.array(me()),), {"same": "text"})

    assert own_values(strategy, step).tolist() == [
        [sum(range(count)), 10 * i] for i in range(count)
    ]
    assert calls == [(strategy, None, "text")]


@on_several
def test_reduce(strategy):
    count = strategy.num_replicas_in_sync
    rows = PerReplica([np.array([1.0, 2, 3]), np.array([6.0]), np.zeros(0)][:count])
    assert (strategy.reduce("SUM", rows, 0), strategy.reduce("Mean", rows, axis=-1)) == (12, 3)
    ids = strategy.run(lambda: {"a": np.int32(me() + 1), "b": None})
    assert_same(strategy.reduce("mean", ids)["a"], np.float64((count + 1) / 2))
    big = PerReplica([cast(np.full(2, 60000.0), F16)] * count)
    assert_same(strategy.reduce("mean", big), np.full(2, 60000, F16))
    assert_same(strategy.reduce("mean", big, 0), np.float16(60000))
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert np.isinf(strategy.reduce("sum", big)).all()
    assert strategy.reduce("mean", 5.0) == strategy.reduce("mean", np.array([4, 6]), 0) == 5
    for bad, message in [
        (("sum", 5.0), "not a PerReplica"),
        (("max", rows), "'sum' or 'mean'"),
        (("sum", rows), r"float64\[3\].*float64\[1\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            strategy.reduce(*bad)


@on_all
@given(st.lists(st.tuples(st.sampled_from(FLOATS), shapes), max_size=4), st.booleans(), st.data())
@quiet
def test_all_reduce_adds_wide_and_gives_everyone_the_same_bits(strategy, layouts, mean, data):
    count = strategy.num_replicas_in_sync
    nests = [[data.draw(plain_arrays(*layout)) for layout in layouts] for _ in range(count)]
    expected = []
    for (dtype, _), *parts in zip(layouts, *nests, strict=True):
        total, *rest = (astype(part, F64 if dtype == F64 else F32) for part in parts)
        total = sum(rest, total)
        expected.append(astype(total / count if mean else total, dtype))

    def step():
        own = [adopt(x) if x.itemsize < 4 else x for x in nests[me()]]
        totals = get_replica_context().all_reduce("mean" if mean else "sum", own)
        for total, wanted in zip(totals, expected, strict=True):
            assert_same(total, wanted)

    strategy.run(step)


@on_several
def test_all_reduce_of_large_and_many_arrays(strategy):
    count = strategy.num_replicas_in_sync
    sizes = [5] * 40 + [1_300_001, 0, 7] + [50_001] * 25

    def step():
        nest = {
            f"{i}": np.arange(size, dtype=F32)[::-1] * (me() + 1) for i, size in enumerate(sizes)
        }
        nest |= {"ids": np.array([True, me() > 0]), "z": np.array([1j])}
        totals = get_replica_context().all_reduce(
            "sum", dict(reversed(nest.items())) if me() else nest
        )
        for i, size in enumerate(sizes):
            assert_same(totals[f"{i}"], np.arange(size, dtype=F32)[::-1] * sum(range(count + 1)))
        assert (totals["ids"].tolist(), totals["z"].tolist()) == ([count, count - 1], [count * 1j])
        totals["0"][:] = me()  # its own to change
        get_replica_context().all_reduce("sum", 0)
        assert (totals["0"] == me()).all()

    strategy.run(step)


@on_several
def test_a_narrow_mean_neither_overflows_nor_vanishes(strategy):
    x = cast(np.array([40000, 2**-24]), F16)
    strategy.run(lambda: assert_same(get_replica_context().all_reduce("mean", x), x))


@on_several
@pytest.mark.parametrize("dtype", [np.dtype(int), BF16, E4M3], ids=str)
def test_gathers(strategy, dtype):
    count = strategy.num_replicas_in_sync
    expected = np.repeat(np.arange(count), np.arange(count) + 1)[None].astype(dtype)

    def step():
        own = np.full((1, me() + 1), me()).astype(dtype)
        assert_same(get_replica_context().all_gather({"x": own}, 1)["x"], expected)
        return own

    parts = strategy.run(step)
    assert_same(strategy.gather(parts, -1), expected)
    assert strategy.gather(expected, 0) is expected
    for bad, axis in [(parts, 0), (PerReplica([np.ones(())] * count), 0)]:
        with pytest.raises(ValueError, match=r"shapes differ|no axis"):
            strategy.gather(bad, axis)


@on_all
@given(st.lists(st.integers(0, 7), max_size=3))
def test_datasets_are_cut_into_consecutive_shares(strategy, lengths):
    count = strategy.num_replicas_in_sync
    batches = [{"x": np.arange(n * 3.0).reshape(n, 3), "y": (np.arange(n), None)} for n in lengths]
    dataset = strategy.distribute_dataset(batches)
    for batch, shares in zip(batches * 2, [*dataset, *dataset], strict=True):
        n, each = len(batch["x"]), -(-len(batch["x"]) // count)
        found = strategy.run(lambda share: np.array([share["x"].shape]), (shares,))
        assert strategy.gather(found, 0).tolist() == [
            [np.clip(n - i * each, 0, each), 3] for i in range(count)
        ]
        assert_same(strategy.gather(shares, 0)["x"], batch["x"])


@on_all
def test_bad_datasets(strategy):
    with pytest.raises(TypeError, match="iterable of batches"):
        strategy.distribute_dataset(np.ones((4, 2)))
    for batch, message in [((np.ones(2), np.ones(3)), "one length"), ([1, 2], "batch axis")]:
        with pytest.raises(ValueError, match=message):
            next(iter(strategy.distribute_dataset([batch])))


@on_several
def test_inputs_may_differ_only_along_the_batch_axis(strategy):
    def run(first, others):
        strategy.run(len, (PerReplica([first] + [others] * (strategy.num_replicas_in_sync - 1)),))

    run(np.ones((1, 2)), np.ones((2, 2)))
    for first, others in [(np.ones((2, 1)), np.ones((2, 2))), (np.ones(2, np.int32), np.ones(2))]:
        with pytest.raises(ValueError, match=r"(?s)dtypes or shapes differ.*PerReplica:\{"):
            run(first, others)


# Faults


def all_reduce(value=1.0):
    return get_replica_context().all_reduce("sum", value)


def fail():
    raise KeyError("boom")


FAULTS = {
    "raises before a collective": (fail, all_reduce, KeyError, "boom"),
    "raises after one": (lambda: (all_reduce(), fail()), all_reduce, KeyError, "boom"),
    "raises with none": (fail, int, KeyError, "boom"),
    "skips one": (int, all_reduce, RuntimeError, "out of step"),
    "makes one more": (
        lambda: (all_reduce(), all_reduce()),
        all_reduce,
        RuntimeError,
        "out of step",
    ),
    "makes another": (
        lambda: get_replica_context().merge_call(id),
        all_reduce,
        RuntimeError,
        "merge_call",
    ),
    "brings another shape": (
        lambda: all_reduce(np.ones(2)),
        all_reduce,
        ValueError,
        r"float64\[2\]",
    ),
    "brings another dtype": (lambda: all_reduce(np.float32(1)), all_reduce, ValueError, "float32"),
    "brings another nest": (lambda: all_reduce({"a": 1.0}), all_reduce, ValueError, "'a'"),
    "brings text": (lambda: all_reduce("1"), all_reduce, TypeError, "str"),
    "is interrupted": (
        lambda: (_ for _ in ()).throw(KeyboardInterrupt("stop")),
        all_reduce,
        KeyboardInterrupt,
        "stop",
    ),
}


@on_several
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_fault_raises_everywhere_and_the_next_step_works(strategy, fault, culprit):
    odd, usual, error, message = FAULTS[fault]
    with pytest.raises(error, match=message):
        strategy.run(lambda: odd() if me() == culprit else usual())
    assert (
        own_values(strategy, all_reduce).tolist()
        == [strategy.num_replicas_in_sync] * strategy.num_replicas_in_sync
    )


@on_several
def test_a_failure_cannot_be_swallowed(strategy):
    def step():
        if me() == 1:
            fail()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="boom"):
                all_reduce()

    with pytest.raises(KeyError, match="boom"):
        strategy.run(step)
    with pytest.raises(KeyError, match="boom"):
        strategy.run(lambda: get_replica_context().merge_call(lambda _: fail()))


@on_several
def test_writes_to_different_variables_do_not_mix(strategy):
    pair = [make(strategy, aggregation="mean") for _ in range(2)]
    with pytest.raises(RuntimeError, match="out of step"):
        strategy.run(lambda: pair[me() > 0].assign_add(1.0))
    with pytest.raises(ValueError, match="index"):
        strategy.run(lambda: pair[0].__setitem__(... if me() else (), 1.0))
    assert [float(v) for v in pair] == [10, 10]


# Variables


@on_all
@pytest.mark.parametrize("synchronization", ["auto", "on_read"])
def test_kinds_and_their_wrappers(strategy, synchronization):
    kind = {
        distribute.MirroredStrategy: distribute.MirroredVariable,
        distribute.MPIStrategy: distribute.MirroredVariable,
        distribute.CentralStorageStrategy: distribute.AggregatingVariable,
    }.get(type(strategy), Variable)
    if kind is not Variable and synchronization == "on_read":
        kind = distribute.SyncOnReadVariable
    outsider = Variable(1.0)
    with strategy.scope():
        inner = Variable(
            [1.001], name="w", synchronization=synchronization, aggregation="only_first_replica"
        )
        assert (
            type(copy.deepcopy(outsider)) is type(pickle.loads(pickle.dumps(outsider))) is Variable
        )
    v = autocast.create_autocast_variable(inner)
    assert (type(inner), isinstance(v, kind), isinstance(v, AutoCastVariable)) == (kind, True, True)
    assert (v.name, v.trainable) == ("w", synchronization == "auto")
    with scope(F16):
        assert_same(v.read_value(), np.array([1.001], F16))
        assert_same(v[0], np.float16(1.001))
        assert_same(v.numpy(), np.array([1.001], F32))
        assert_same(strategy.local_results(v)[0].numpy(), np.array([1.001], F32))
        assert (f"dtype_to_cast_to=float16 inner_variable={kind.__name__}:{{" in repr(v)) == (
            kind is not Variable
        )
    for duplicate in (copy.copy(v), copy.deepcopy(v), pickle.loads(pickle.dumps(v))):
        assert type(duplicate) is type(v)
        strategy.run(duplicate.assign, ([2.0],))
        assert (duplicate.tolist(), copies(strategy, v)[-1]) == ([2], [np.float32(1.001)])


@on_several
def test_the_initial_value_is_the_first_replicas(strategy):
    v = make(strategy, lambda: np.random.default_rng().normal(size=3), name="w")
    assert len(np.unique(copies(strategy, v), axis=0)) == 1
    assert v.synchronization == "on_write"
    assert [value.name for value in v.values] == ["w", "w/replica_1", "w/replica_2"][
        : len(v.values)
    ]
    made = strategy.run(lambda: Variable(me() + 5.0))
    assert (made.distribute_strategy, set(copies(strategy, made))) == (strategy, {5})
    v.assign(np.random.default_rng().normal(size=3))
    assert len(np.unique(copies(strategy, v), axis=0)) == 1


@on_several
@pytest.mark.parametrize("duplicate", [lambda v: v, *COPIERS])
def test_one_copy_of_a_mirrored_variable_cannot_be_written(strategy, duplicate):
    v = duplicate(make(strategy, [10.0]))
    own = strategy.local_results(v)[-1]
    if isinstance(v, distribute.MirroredVariable):
        for write in (
            *(lambda write=write: write(own, 4.0) for write, _ in WRITES.values()),
            lambda: AutoCastVariable(own).assign([4.0]),
            lambda: autocast.train.SGD().apply_gradients([(np.ones(1), own)]),
        ):
            with pytest.raises(ValueError, match="the mirrored variable itself"):
                write()
    for copier in COPIERS:
        assert (type(copier(own)), copier(own).assign([1.0])) == (Variable, 1)
    assert copies(strategy, v) == [[10]] * strategy.num_replicas_in_sync
    assert copies(strategy, v.assign([4.0])) == [[4]] * strategy.num_replicas_in_sync
    assert make(strategy, synchronization="on_read").values[0].assign(4.0) == 4


@on_several
def test_bad_variables(strategy):
    for value, options in [(1, {"aggregation": "mean"}), (1.0, {"synchronization": "none"})]:
        with strategy.scope(), pytest.raises(ValueError, match=r"mean|synchronization"):
            Variable(value, **options)
    with pytest.raises(RuntimeError, match="scope"):
        distribute.MirroredVariable(1.0)


# A variable starts at 10. Replica i passes 1 + 2i, so with two replicas these are Keras's numbers.
AGGREGATES = {"sum": np.sum, "mean": np.mean, "only_first_replica": lambda values: values[0]}
aggregations = pytest.mark.parametrize("aggregation", ["none", *AGGREGATES])


def passed(strategy):
    return [1.0 + 2 * i for i in range(strategy.num_replicas_in_sync)]


WRITES = {
    "assign": (lambda v, x: v.assign([x]), lambda x: x),
    "setitem": (lambda v, x: v.__setitem__(0, x), lambda x: x),
    "assign_add": (lambda v, x: v.assign_add([x]), lambda x: 10 + x),
    "-=": (lambda v, x: v.__isub__(x), lambda x: 10 - x),
    "scatter_add": (lambda v, x: v.scatter_add(IndexedSlices([x], [0])), lambda x: 10 + x),
    "scatter_nd_sub": (lambda v, x: v.scatter_nd_sub([[0]], [x]), lambda x: 10 - x),
    "scatter_update": (lambda v, x: v.scatter_update(IndexedSlices([x], [0])), lambda x: x),
    "scatter_min": (lambda v, x: v.scatter_min(IndexedSlices([x], [0])), lambda x: x),
    "*=": (lambda v, x: v.__imul__(x), lambda x: 10 * x),
}
MEANINGLESS = {
    "sum": {"setitem", "scatter_update", "scatter_min", "*="},
    "mean": {"scatter_update", "scatter_min"},
}


@on_several
@aggregations
@pytest.mark.parametrize("name", WRITES)
def test_mirrored_and_aggregating_writes(strategy, aggregation, name):
    (write, result), values = WRITES[name], passed(strategy)
    v, expected = make(strategy, [10.0], aggregation=aggregation), 10
    if aggregation == "none" or name in MEANINGLESS.get(aggregation, ()):
        with pytest.raises(
            ValueError if aggregation == "none" else NotImplementedError, match="aggregation"
        ):
            strategy.run(lambda: write(v, values[me()]))
    else:
        strategy.run(lambda: write(v, values[me()]))
        expected = result(AGGREGATES[aggregation](values))
    assert np.ravel([*copies(strategy, v), v.numpy()]) == pytest.approx(expected, rel=1e-6)
    write(v.assign([10.0]), 4.0)
    assert copies(strategy, v) == [[result(4)]] * len(values)


@on_several
@aggregations
@pytest.mark.parametrize("name", WRITES)
def test_sync_on_read_writes_are_local_and_reads_aggregate(strategy, aggregation, name):
    (write, result), values = WRITES[name], passed(strategy)
    v = make(strategy, [10.0], aggregation=aggregation, synchronization="on_read")
    strategy.run(lambda: write(v, values[me()]))
    assert copies(strategy, v) == [[result(x)] for x in values]
    for read in (v.read_value, lambda: v.sparse_read([0]), lambda: v.T + 0):
        if aggregation == "none":
            with pytest.raises(ValueError, match="aggregation is 'none'"):
                read()
        else:
            with scope(BF16):
                assert_same(read(), astype([AGGREGATES[aggregation]([*map(result, values)])], BF16))


@on_several
@aggregations
def test_sync_on_read_across_replicas(strategy, aggregation):
    count = strategy.num_replicas_in_sync
    v = make(strategy, aggregation=aggregation, synchronization="on_read")
    if aggregation == "sum":
        assert v == 10 * count
        with pytest.raises(ValueError, match="use assign"):
            v.assign_add(4)
    else:
        v.assign_add(4)
    assert copies(strategy, v) == [10 if aggregation == "sum" else 14] * count
    v.assign(4)
    assert copies(strategy, v) == pytest.approx(
        [4 / count if aggregation == "sum" else 4] * count, rel=1e-6
    )


@on_several
@given(
    plain_arrays(st.sampled_from([F32, F64, BF16, F16]))
    | hnp.arrays(st.sampled_from([np.int32, np.uint64]), 2)
)
def test_a_summed_variable_reads_back_what_it_was_assigned(strategy, value):
    with strategy.scope():
        v = Variable(np.zeros_like(value), aggregation="sum", synchronization="on_read")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(astype(v.assign(value).numpy(), F64), astype(value, F64))


@on_several
@given(st.sampled_from([*AGGREGATES]), st.data())
def test_any_updates_leave_the_copies_identical_and_like_one_variable(strategy, aggregation, data):
    count, shape = strategy.num_replicas_in_sync, (4, 2)
    v, model = make(strategy, np.ones(shape, F32), aggregation=aggregation), np.ones(shape, F32)
    divisor, heard = (
        np.float32(count if aggregation == "mean" else 1),
        1 if aggregation == "only_first_replica" else count,
    )
    for name in data.draw(
        st.lists(st.sampled_from(["assign", "assign_sub", "scatter", "across"]), max_size=5)
    ):
        values = [data.draw(plain_arrays(F32, shape, special=False)) for _ in range(count)]
        rows = [
            data.draw(hnp.arrays(int, st.integers(0, 4), elements=st.integers(-4, 3)))
            for _ in range(count)
        ]
        total = sum(values[1:heard], values[0]) / divisor

        def step(values=values, rows=rows, name=name):
            if name == "scatter":
                v.scatter_add(IndexedSlices(values[me()][: len(rows[me()])], rows[me()]))
            else:
                getattr(v, name)(values[me()])

        with scope(BF16):
            if name == "across":
                v.__imul__(values[0])
                model *= values[0]
            else:
                strategy.run(step)
                model = {"assign": total, "assign_sub": model - total, "scatter": model}[
                    name
                ].astype(F32)
            for own, at in zip(values[: heard * (name == "scatter")], rows, strict=False):
                np.add.at(model, at, own[: len(at)] / divisor)
            assert_same(
                own_values(strategy, v.read_value),
                np.stack([astype(model, BF16)] * count),
            )
        assert own_values(strategy, v.numpy).tobytes() == model.tobytes() * count


@on_several
@pytest.mark.parametrize("synchronization", ["auto", "on_read"])
def test_rows_cost_rows(strategy, synchronization):
    v = make(
        strategy, np.ones((20_000, 64), F32), aggregation="mean", synchronization=synchronization
    )

    def scatter():
        v.scatter_add(IndexedSlices(v[[3]], [3]))

    def step():
        # All replicas start first, because free-threaded Python spends a megabyte on each thread.
        get_replica_context().all_reduce("sum", 1)
        if me():
            scatter()
        else:
            assert peak_bytes(scatter) < v.nbytes / 50

    with scope(BF16):
        for use in (lambda: v[[3]], lambda: v.take([3], 0)):
            assert peak_bytes(use) < v.nbytes / 50
        strategy.run(step)


@on_all
def test_files_are_those_of_plain_variables(strategy, path):
    values = {"w": np.array([1.001, 2], F32), "total": np.array(0.1, F32)}
    with strategy.scope():
        nest = autocast.as_variables({"w": values["w"]})
        nest["total"] = wrapper(0.0, aggregation="sum", synchronization="on_read").assign(
            values["total"]
        )
    with scope(F16):
        autocast.save(path, nest)
    own = f"{path}.{os.getpid()}.{threading.get_ident()}"
    autocast.save(own, values)
    with open(path, "rb") as ours, open(own, "rb") as plain:
        assert ours.read() == plain.read()
    for v in nest.values():
        v[...] = 0
    autocast.restore(path, nest)
    assert copies(strategy, nest["w"]) == [values["w"].tolist()] * strategy.num_replicas_in_sync
    assert nest["total"] == values["total"]
    with pytest.raises(FileNotFoundError):
        autocast.save(os.path.join(path + ".absent", "weights"), nest)


@on_several
def test_dicts_are_matched_by_key(strategy):
    def step():
        return {key: np.full(len(key), me()) for key in ("a", "bb")[:: -1 if me() else 1]}

    results, total = strategy.run(step), sum(range(strategy.num_replicas_in_sync))
    totals = strategy.reduce("sum", results)
    assert (totals["a"].tolist(), totals["bb"].tolist()) == ([total], [total] * 2)
    strategy.run(len, (strategy.run(lambda: {key: x[None] for key, x in step().items()}),))
    with pytest.raises(ValueError, match="differ"):
        strategy.reduce("sum", strategy.run(lambda: {str(me()): np.ones(1)}))


@on_several
def test_reducing_a_variable_reduces_what_the_replicas_read(strategy):
    v = make(strategy, 1.0)
    with scope(BF16):
        assert_same(strategy.reduce("sum", v), astype(strategy.num_replicas_in_sync, BF16))


@on_several
def test_what_a_step_cannot_hold(strategy, path):
    with strategy.scope():
        count = Variable(0, dtype="int32", aggregation="sum")
    twin = copy.deepcopy(count)
    for error, message, step in [
        (ValueError, "does not fit int32", lambda: count.assign(2**30 + 5)),
        (RuntimeError, "out of step", lambda: (twin if me() else count).assign(1)),
        (RuntimeError, "inside a replica", lambda: autocast.save(path, [count])),
        (
            RuntimeError,
            "inside a merge_call",
            lambda: get_replica_context().merge_call(lambda s: s.run(int)),
        ),
    ]:
        with pytest.raises(error, match=message):
            strategy.run(step)
    assert count == twin == 0
