"""The errors of scopes, policies, dtypes' names and strategies give advice that works."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from support import BF16, E4M3, F16, F32, NARROW, as_array, plain, scope, wrapper

import autocast
from autocast import Policy, Variable, cast, current_dtype, full_precision
from autocast.distribute import MirroredStrategy, OneDeviceStrategy, get_replica_context

strategy = MirroredStrategy(2)


def reads_as(context):
    with context:
        return wrapper([1.0]).read_value().dtype


def casts_to(dtype):
    return cast(np.ones(1), dtype).dtype


def as_global(policy):
    autocast.set_global_policy(policy)
    try:
        return autocast.global_policy().compute_dtype
    finally:
        autocast.set_global_policy(None)


# A function of a name, a bad name, and the dtype that comes of each name that the error quotes.
NAMES = [
    (lambda x: Policy(x).compute_dtype, "U3", {"mixed_float16": F16, "float32": F32}),
    (lambda x: Policy(x).compute_dtype, F16, {"mixed_float16": F16, "float32": F32}),
    (lambda x: Policy(x).compute_dtype, "mixed_bf16", {"mixed_bfloat16": BF16}),
    (lambda x: Policy(x).compute_dtype, "mixed", {"bfloat16": BF16, "float8_e4m3fn": E4M3}),
    (lambda x: Policy(x).compute_dtype, "float4_e2m1fn", {"float8_e4m3fn": E4M3}),
    (as_global, "int32", {"float32": F32, "mixed_bfloat16": BF16}),
    (casts_to, "Mixed_BFloat16", {"bfloat16": BF16, "float32": F32}),
    (casts_to, "mixed_float8", {"float16": F16, "bfloat16": BF16, "float8_e4m3fn": E4M3}),
    (casts_to, "int32", {"float32": F32, "float16": F16, "bfloat16": BF16}),
    (casts_to, 16, {"bfloat16": BF16}),
    (casts_to, ml_dtypes.float8_e8m0fnu, {"float8_e4m3fn": E4M3}),
    (lambda x: reads_as(scope(x)), "mixed_float16", {"float16": F16, "float32": F32}),
    (lambda x: reads_as(scope(x)), ["float16"], {"bfloat16": BF16}),
    (lambda x: Variable(1.0, dtype=x).dtype, "mixed_float16", {"float16": F16, "float32": F32}),
]


@pytest.mark.parametrize(("function", "bad", "advised"), NAMES)
def test_the_names_that_an_error_gives_are_accepted(function, bad, advised):
    with pytest.raises((TypeError, ValueError)) as caught:
        function(bad)
    for name, dtype in advised.items():
        assert repr(name) in str(caught.value)
        assert function(name) == dtype


@pytest.mark.parametrize("function", [casts_to, lambda x: Policy(x).compute_dtype])
def test_each_choice_for_float8_is_accepted(function):
    with pytest.raises(ValueError, match="ambiguous") as caught:
        function("fp8")
    names = re.findall(r"float8_\w+", str(caught.value))
    assert sorted(names) == sorted(dtype.name for dtype in NARROW if dtype.itemsize == 1)
    assert [function(name).name for name in names] == names


@pytest.mark.parametrize("name", ["mixed_float8", "mixed_fp8", "mixed_e4m3", "MIXED_float8_e5m2"])
def test_float8_over_float32_variables_is_a_scope(name):
    with pytest.raises(ValueError, match="is not a policy") as caught:
        Policy(name)
    assert "Policy(" not in str(caught.value)
    [advice] = re.findall(r"enable_auto_cast_variables\(.*?\)", str(caught.value))
    w = wrapper([1.01])
    with eval(advice, vars(autocast).copy()):
        assert (w.dtype, (w * 2).dtype, plain(w * 2)) == (F32, E4M3, 2)


def in_replicas(step):
    return [np.asarray(x).tolist() for x in strategy.local_results(strategy.run(step))]


def number():
    return np.array([get_replica_context().replica_id_in_sync_group + 1])


def merge(*args, **kwargs):
    return get_replica_context().merge_call(*args, **kwargs)


def entered(*contexts):
    """Enter each in turn, and return the kind of variable that is made in the last."""
    with contexts[0]:
        return entered(*contexts[1:]) if contexts[1:] else type(Variable(1.0)).__name__


def twice(make):
    return [entered(make()), entered(make())]


def merged_count(by_replica):
    """Merge with each replica's own arguments, and return how many the function got."""
    return in_replicas(lambda: merge(lambda _, *args: len(args), by_replica[number()[0] - 1]))


@full_precision
def double_and_add(x, y):
    x *= 2
    return (x + y).tolist()


@full_precision
def append_and_count(items, change):
    items.append(0)
    change(items)
    return len(items)


def with_overlap(second):
    x = as_array([1, 2], F16)
    return double_and_add(x, second(x))


def with_closure(is_shared):
    items = [as_array([1], F16)]
    return append_and_count(items, lambda own: (items if is_shared else own).append(1))


# A mistake, the advice that its error gives, the same call as advised, and the result of that.
MISTAKES = {
    "a scope as a bare decorator": (
        lambda: scope(current_dtype),
        "write enable_auto_cast_variables('bfloat16'), also as a decorator",
        lambda: scope("bfloat16")(current_dtype)(),
        BF16,
    ),
    "a policy as a dtype": (
        lambda: scope(Policy("mixed_float16")),
        "policy.scope()",
        lambda: reads_as(Policy("mixed_float16").scope()),
        F16,
    ),
    "a decorated class": (
        lambda: scope(F16)(type("Model", (), {})),
        "decorate functions and methods",
        lambda: type("Model", (), {"call": scope(F16)(lambda self: current_dtype())})().call(),
        F16,
    ),
    "an option by position": (
        lambda: full_precision(False),
        "give options by keyword",
        lambda: scope(F16)(full_precision(cast_back=False)(lambda x: x))(as_array(1, F16)).dtype,
        F32,
    ),
    "arguments that overlap": (
        lambda: with_overlap(lambda x: x[::-1]),
        "Reach that data by one argument alone",
        lambda: with_overlap(lambda x: x),
        [4, 8],
    ),
    "an argument that is also in a closure": (
        lambda: with_closure(is_shared=True),
        "Reach that data by one argument alone",
        lambda: with_closure(is_shared=False),
        3,
    ),
    "a strategy's scope that is used again": (
        lambda: twice(functools.cache(strategy.scope)),
        "repeat the call that gave it",
        lambda: twice(strategy.scope),
        ["MirroredVariable"] * 2,
    ),
    "two strategies": (
        lambda: entered(OneDeviceStrategy().scope(), strategy.scope()),
        "leave that one's scope first, or use a single strategy object",
        lambda: [*twice(strategy.scope), entered(strategy.scope(), strategy.scope())],
        ["MirroredVariable"] * 3,
    ),
    "scope in a replica": (
        lambda: in_replicas(lambda: entered(strategy.scope())),
        "leave the call out",
        lambda: in_replicas(lambda: type(Variable(1.0)).__name__),
        ["MirroredVariable"],
    ),
    "run in a replica": (
        lambda: in_replicas(lambda: strategy.run(number)),
        "call the function directly",
        lambda: in_replicas(lambda: number()),
        [[1], [2]],
    ),
    "reduce in a replica": (
        lambda: in_replicas(lambda: strategy.reduce("sum", number())),
        "use get_replica_context().all_reduce",
        lambda: in_replicas(lambda: get_replica_context().all_reduce("sum", number())),
        [[3], [3]],
    ),
    "gather in a replica": (
        lambda: in_replicas(lambda: strategy.gather(number(), 0)),
        "use get_replica_context().all_gather",
        lambda: in_replicas(lambda: get_replica_context().all_gather(number(), 0)),
        [[1, 2], [1, 2]],
    ),
    "run in a merge_call": (
        lambda: in_replicas(lambda: merge(lambda _: in_replicas(number))),
        "call it after the step has ended",
        lambda: in_replicas(lambda: merge(lambda _: 0)) + in_replicas(number),
        [0, [1], [2]],
    ),
    "an array as args": (
        lambda: strategy.run(len, np.ones((1, 3))),
        "write (x,)",
        lambda: strategy.run(len, (np.ones((1, 3)),)),
        1,
    ),
    "an array as the args of a merge_call": (
        lambda: merged_count([np.ones((2, 3))] * 2),
        "write (x,)",
        lambda: merged_count([(np.ones((2, 3)),)] * 2),
        [1],
    ),
    "an array as kwargs": (
        lambda: strategy.run(lambda name: len(name), (), np.ones(3)),
        "write {'name': x}",
        lambda: strategy.run(lambda name: len(name), (), {"name": np.ones(3)}),
        3,
    ),
    "merge_calls that differ": (
        lambda: merged_count([(1.0,), ()]),
        "with None where a replica has no value",
        lambda: merged_count([(1.0,), (None,)]),
        [1],
    ),
    "the sum of one shared value": (
        lambda: strategy.reduce("sum", strategy.run(lambda: 1.5)),
        "have them return np.array(value)",
        lambda: strategy.reduce("sum", strategy.run(lambda: np.array(1.5))),
        3,
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_advice_works(name):
    mistake, advice, mended, expected = MISTAKES[name]
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(advice)):
        mistake()
    assert mended() == expected


def test_a_replica_saves_after_run_or_in_a_merge_call(tmp_path):
    def save(name):
        autocast.save(tmp_path / name, {"w": np.ones(1)})

    with pytest.raises(RuntimeError, match="do it after run, or in a merge_call"):
        strategy.run(save, ("in a replica",))
    strategy.run(merge, (lambda _: save("merged"),))
    save("after")
    assert {x.name: autocast.load(x)["w"] for x in tmp_path.iterdir()} == {"merged": 1, "after": 1}
