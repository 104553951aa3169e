"""The wrapper of a distributed variable is an instance of its class too."""

import abc
import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    COPIERS,
    F16,
    F32,
    assert_same,
    astype,
    in_threads,
    plain_arrays,
    quiet,
    scope,
    scope_dtypes,
)

from autocast import AutoCastVariable, IndexedSlices, Variable, create_autocast_variable
from autocast.distribute import DistributedVariable


class Counting(DistributedVariable):
    """A user's kind, with its own constructor, state and methods."""

    label = "counting"

    def __init__(self, values, writes=0):
        super().__init__(values)
        self.writes = writes

    def assign(self, value, **options):
        self.writes += 1
        return super().assign(value, **options)

    def halve(self):
        return self.assign(self / 2)

    @property
    def total(self):
        return self.sum()

    @classmethod
    def of(cls, value):
        return cls([Variable(value), Variable(value)])


class Summing(Counting, abc.ABC):
    """A kind that reads in its own way, and has a metaclass and slots."""

    __slots__ = ("slot",)

    def read_value(self):
        return np.asarray(super().read_value() + self.values[1].read_value())


kinds = st.sampled_from([DistributedVariable, Counting, Summing])


def make(kind, value):
    return kind([Variable(value, name="w"), Variable(value, name="w/replica_1")])


@given(kinds, plain_arrays(F32), scope_dtypes)
@quiet
def test_a_wrapper_is_both_and_casts(kind, master, dtype):
    inner = make(kind, master)
    v = create_autocast_variable(inner)
    assert isinstance(v, AutoCastVariable)
    assert isinstance(v, kind)
    assert (
        type(v)
        is type(create_autocast_variable(make(kind, 1.0)))
        is type(create_autocast_variable(v))
    )
    stored = master + master if kind is Summing else master
    with scope(dtype):
        for value in (v.read_value(), v[...], v.T.T.read_value()):
            assert_same(value, astype(stored, F32 if dtype is None else dtype))
        assert_same(v.numpy(), stored)
        assert_same(inner.read_value(), stored)
        assert [value.read_value().dtype for value in v.values] == [F32, F32]
        assert v.assign(np.ones(master.shape)).assign_add(np.ones(master.shape)) is v
    assert all((value == 2).all() for value in inner.values)


@given(kinds, scope_dtypes, st.sampled_from(COPIERS))
def test_wrappers_copy_and_pickle(kind, dtype, copier):
    v = create_autocast_variable(make(kind, [1.001]))
    with scope(dtype):
        duplicate = copier(v)
    assert type(duplicate) is type(v)
    assert_same(duplicate.numpy(), v.numpy())
    duplicate.scatter_update(IndexedSlices(5.0, 0))
    assert [value.tolist() for value in duplicate.values] == [[5], [5]]
    assert_same(v.values[1].numpy(), np.array([1.001], F32))
    with scope(BF16):
        assert duplicate.read_value().dtype == BF16


def test_the_wrapped_class_runs_on_the_wrapped_variable():
    inner = Counting.of([1.001])
    v = create_autocast_variable(inner)
    with scope(F16):
        assert v.halve() is v
        assert v.assign(v.numpy()) is v
        assert v.total == np.float32(1.001) / 2
    assert (v.writes, inner.writes, v.label, type(v).label) == (2, 2, "counting", "counting")
    v.writes = 0
    assert inner.writes == 0
    assert type(v.of(1.0)) is Counting


def test_attributes_are_delegated_but_protocols_are_not():
    class Displayed(Variable):
        markup = "<b>float32</b>"

        def __html__(self):
            return self.markup

    v = AutoCastVariable(Displayed(1.0))
    assert v.markup == "<b>float32</b>"
    assert not hasattr(v, "__html__")


def test_slots_are_delegated():
    inner = make(Summing, 1.0)
    create_autocast_variable(inner).slot = 2
    assert inner.slot == 2
    for copier in COPIERS:
        assert copier(create_autocast_variable(inner)).slot == 2


def test_class_hooks_and_finalisers_do_not_see_the_wrapper():
    events = []

    class Hooked(DistributedVariable):
        def __init_subclass__(cls, *, key):
            events.append(key)

        def __del__(self):
            events.append("closed")

    inner = make(Hooked, 1.0)
    create_autocast_variable(inner)
    gc.collect()
    assert events == []


def test_racing_threads_get_one_class():
    for _ in range(20):
        kind = type("Fresh", (DistributedVariable,), {})
        wrappers = in_threads(*[lambda kind=kind: create_autocast_variable(make(kind, 1.0))] * 4)
        assert len({type(v) for v in wrappers}) == 1


def test_a_plain_variable_gets_a_plain_wrapper():
    assert type(create_autocast_variable(Variable(1.0))) is AutoCastVariable


def test_a_write_reaches_all_copies_or_none():
    v = DistributedVariable([Variable([1.0]), Variable([3e38])])
    with np.errstate(over="raise"), pytest.raises(FloatingPointError):
        v *= 2
    assert v.values[0].tolist() == [1]


def test_repr():
    with scope(F16):
        assert repr(create_autocast_variable(make(Counting, 1.0))) == (
            "<AutoCastDistributedVariable dtype=float32 dtype_to_cast_to=float16 "
            "inner_variable=Counting:{\n"
            "  0: <Variable 'w' shape=() dtype=float32, numpy=1.0>,\n"
            "  1: <Variable 'w/replica_1' shape=() dtype=float32, numpy=1.0>\n}>"
        )


@pytest.mark.parametrize(
    ("error", "values"),
    [
        (TypeError, []),
        (TypeError, [np.ones(1)]),
        (ValueError, [Variable(1.0), Variable([1.0])]),
        (ValueError, [Variable(1.0), Variable(1)]),
        (ValueError, [Variable(1.0)] * 2),
    ],
)
def test_bad_copies(error, values):
    with pytest.raises(error):
        DistributedVariable(values)


def test_a_kind_that_reads_one_of_its_copies_keeps_the_cache():
    class Last(DistributedVariable):
        def read_value(self):
            return self.values[-1].read_value()

    v = create_autocast_variable(Last([Variable([1.0]), Variable([2.0])]))
    with scope(F16):
        assert np.shares_memory(v.read_value(), v.read_value())
        assert v.assign_add([1]).tolist() == [3]
