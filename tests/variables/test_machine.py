"""Interleaves scopes, reads, writes, scatters and copies, against arrays that model the masters."""

import dataclasses

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
)
from support import COPIERS, F32, NARROW, assert_same, astype, plain_arrays, scope, scope_dtypes

from autocast import IndexedSlices, Variable, create_autocast_variable, current_dtype
from autocast.distribute import DistributedVariable

SHAPE = (4, 3)
values = plain_arrays(F32, SHAPE)
rows = hnp.arrays(int, st.integers(0, 5), elements=st.integers(-4, 3))


@dataclasses.dataclass(eq=False)
class Handle:
    variable: Variable
    master: np.ndarray  # shared by all handles on one storage
    casts: bool

    def __repr__(self):
        return type(self.variable).__name__


class Machine(RuleBasedStateMachine):
    handles = Bundle("handles")

    def __init__(self):
        super().__init__()
        self.scopes, self.held, self.all = [], [], []
        self.errstate = np.errstate(all="ignore")
        self.errstate.__enter__()

    def teardown(self):
        while self.scopes:
            self.leave()
        self.errstate.__exit__(None, None, None)

    def expected(self, handle):
        dtype = self.scopes[-1][0] if self.scopes and handle.casts else None
        return astype(handle.master, F32 if dtype is None else dtype)

    def add(self, variable, master, casts):
        self.all.append(Handle(variable, master, casts))
        return self.all[-1]

    @initialize(target=handles, value=values, distributed=st.booleans())
    def create(self, value, distributed):
        plain = (
            DistributedVariable([Variable(value), Variable(value)])
            if distributed
            else Variable(value)
        )
        return self.add(plain, astype(value, F32), casts=False)

    @rule(target=handles, handle=handles)
    def wrap(self, handle):
        return self.add(create_autocast_variable(handle.variable), handle.master, casts=True)

    @rule(target=handles, handle=handles, copier=st.sampled_from(COPIERS))
    def duplicate(self, handle, copier):
        return self.add(copier(handle.variable), handle.master.copy(), handle.casts)

    @rule(dtype=scope_dtypes)
    def enter(self, dtype):
        self.scopes.append((dtype, scope(dtype)))
        self.scopes[-1][1].__enter__()

    @precondition(lambda self: self.scopes)
    @rule()
    def leave(self):
        self.scopes.pop()[1].__exit__(None, None, None)

    @rule(handle=handles, transposed=st.booleans())
    def hold_a_read(self, handle, transposed):
        value = handle.variable.T.read_value().T if transposed else handle.variable.read_value()
        self.held.append((value, self.expected(handle)))

    @rule()
    def drop_reads(self):
        self.held.clear()

    @rule(handle=handles, rows=rows)
    def read_rows(self, handle, rows):
        self.held.append((handle.variable.sparse_read(rows), self.expected(handle)[rows]))

    @rule(handle=handles, source=handles)
    def assign_from(self, handle, source):
        handle.variable.assign(source.variable)
        handle.master[...] = source.master

    @rule(handle=handles, source=handles)
    def assign_a_read(self, handle, source):
        value = self.expected(source)
        if value.dtype in NARROW:
            with pytest.raises(ValueError, match="would round the master"):
                handle.variable.assign(source.variable.read_value())
        else:
            handle.variable.assign(source.variable.read_value())
            handle.master[...] = value

    @rule(handle=handles, source=handles)
    def subtract(self, handle, source):
        handle.variable -= source.variable
        handle.master -= source.master

    @rule(handle=handles, source=handles)
    def subtract_a_read(self, handle, source):
        delta = astype(self.expected(source), F32)
        handle.variable -= source.variable.read_value()
        handle.master -= delta

    @rule(handle=handles, value=values, row=st.integers(-4, 3))
    def set_row(self, handle, value, row):
        handle.variable[row] = handle.master[row] = value[0]

    @rule(handle=handles, value=values, rows=rows, out_of_range=st.booleans())
    def scatter(self, handle, value, rows, out_of_range):
        if out_of_range:
            with pytest.raises(IndexError):
                handle.variable.scatter_add(IndexedSlices(1.0, [*rows, 4]))
            return
        handle.variable.scatter_add(IndexedSlices(value[rows], rows))
        for row in rows:
            handle.master[row] += value[row]

    @rule(handle=handles)
    def clear_cache(self, handle):
        handle.variable.clear_cache()

    @invariant()
    def everything_agrees(self):
        assert str(current_dtype()) == str(self.scopes[-1][0] if self.scopes else None)
        for handle in self.all:
            assert_same(handle.variable.read_value(), self.expected(handle))
            for variable in getattr(handle.variable, "values", [handle.variable]):
                assert_same(variable.numpy(), handle.master)
        for value, expected in self.held:
            assert_same(value, expected)


TestMachine = Machine.TestCase
