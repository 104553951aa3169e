"""However a run is saved, restored, reordered and interrupted, it ends as an unbroken one."""

import inspect
import signal
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import BF16, F16, F32, ROOT, assert_same, in_threads, scope

import autocast
from autocast import layers, train
from autocast.train import SGD, Adam, AdamW, LossScaleOptimizer, RMSprop

OPTIMIZERS = [
    lambda: SGD(0.05, momentum=0.9, global_clipnorm=1),
    lambda: AdamW(lambda step: 0.1 / (1 + step), amsgrad=True),
    lambda: RMSprop(0.01, momentum=0.5),
    lambda: LossScaleOptimizer(Adam(0.05), True, 2**16, 2),
]
NAMES = ("q", "k", "v")


def batch(step):
    """Every fourth batch holds a NaN, and every third has gradients that overflow a scale."""
    x = np.random.default_rng(step).normal(size=(4, 3)).astype(F32)
    return x * (np.nan if step % 4 == 3 else 1), x * (30 if step % 3 == 1 else 1)


class OwnLoop:
    """Three weights of one shape, so that state which is swapped still fits."""

    def __init__(self, make, dtypes, order=NAMES, seed=0):
        start = np.random.default_rng(seed).normal(size=(3, 3, 3))
        values = {name: start[NAMES.index(name)] for name in order}
        self.params = autocast.as_variables(values, dtype=dtypes[0])
        self.optimizer, self.dtype = make(), dtypes[1]

    def step(self):
        (x, y), p = batch(self.steps), self.params
        with scope(self.dtype), np.errstate(all="ignore"):
            self.optimizer.minimize(
                lambda: np.mean((np.tanh(x @ p["q"]) * (x @ p["k"]) @ p["v"] - y) ** 2), p
            )

    @property
    def steps(self):
        return self.optimizer.iterations + self.optimizer.skipped_steps

    def nest(self):
        return {"params": self.params, "optimizer": self.optimizer.state(self.params)}

    def save(self, path):
        autocast.save(path, self.nest())

    def restore(self, path):
        autocast.restore(path, self.nest())

    def weights(self):
        return [self.params[name].numpy() for name in NAMES]


class Fitted(OwnLoop):
    def __init__(self, make, dtypes, order=NAMES, seed=0):
        policy = dtypes[1].name if dtypes[0] == dtypes[1] else f"mixed_{dtypes[1].name}"
        np.random.seed(seed)  # noqa: NPY002
        kinds = {"q": (layers.Dense, 3), "k": (layers.Dropout, 0.3), "v": (layers.Dense, 3)}
        made = {name: kinds[name][0](kinds[name][1], dtype=policy) for name in order}
        stack = [layers.BatchNormalization(dtype=policy), *map(made.get, NAMES)]
        self.model = train.Sequential([layers.InputLayer((3,)), *stack])
        self.model.compile(make(), "mse")
        self.optimizer, self.weights = self.model.optimizer, self.model.get_weights
        self.restore = self.model.load_weights

    def step(self):
        self.model.fit([batch(self.steps)], verbose=0)

    def save(self, path):
        self.model.save_weights(path, include_optimizer=True)


def interrupted(action, share, calls):
    """Run `action`, with a real Ctrl-C after a `share` of so many calls. Return their number."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        # An error that a profiler raises as a generator resumes would skip its `finally`.
        if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            is_ours = frame.f_code.co_filename.startswith(autocast.__path__[0])
            count += is_ours
            if is_ours and count == 1 + int(share * calls) and calls:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with np.errstate():
            sys.setprofile(profile)
            try:
                action()
            finally:
                sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    return count


shares = st.none() | st.floats(0, 1) | st.integers(70, 100).map(lambda x: x / 100)


class Run(RuleBasedStateMachine):
    @initialize(
        kind=st.sampled_from([OwnLoop, Fitted]),
        make=st.sampled_from(OPTIMIZERS),
        dtypes=st.sampled_from([(F32, F16), (F32, BF16), (BF16, BF16), (F32, F32)]),
    )
    def start(self, kind, make, dtypes):
        self.new = lambda *args: kind(make, dtypes, *args)
        self.run, self.unbroken = self.new(), self.new()
        self.history = [self.unbroken.weights()]
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run")
        trial, other = self.new(), Path(self.folder.name, "trial")
        self.calls = {"step": interrupted(trial.step, 0, 0)}
        self.calls["save"] = interrupted(lambda: trial.save(other), 0, 0)
        self.calls["restore"] = interrupted(lambda: trial.restore(other), 0, 0)

    def do(self, name, share, *args):
        action = getattr(self.run, name)
        interrupted(lambda: action(*args), share or 0, 0 if share is None else self.calls[name])

    @rule(share=shares)
    def step(self, share):
        before = self.run.steps
        self.do("step", share)
        assert self.run.steps == before + 1 or share is not None

    @rule(share=shares)
    def save(self, share):
        self.do("save", share, self.path)

    @precondition(lambda self: self.path.exists())
    @rule(share=shares)
    def restore(self, share):
        self.do("restore", share, self.path)

    @precondition(lambda self: self.path.exists())
    @rule(order=st.permutations(NAMES))
    def start_again(self, order):
        self.run = self.new(order, 1)
        self.run.restore(self.path)

    @precondition(lambda self: type(self.run) is OwnLoop)
    @rule(order=st.permutations(NAMES))
    def reorder(self, order):
        self.run.params = {name: self.run.params[name] for name in order}

    @invariant()
    def has_the_weights_of_the_unbroken_run(self):
        while self.unbroken.steps < self.run.steps:
            self.unbroken.step()
            self.history.append(self.unbroken.weights())
        # Another thread reads them, which hangs if a lock was left held.
        (found,) = in_threads(self.run.weights)
        for a, b in zip(found, self.history[self.run.steps], strict=True):
            assert_same(a, b)

    def teardown(self):
        if hasattr(self, "folder"):
            with self.folder:
                for _ in range(2):  # State that is wrong shows in the next steps.
                    self.run.step()
                self.has_the_weights_of_the_unbroken_run()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=20)


# State by name


def stepped(optimizer, order="vq"):
    params = autocast.as_variables({name: np.zeros(2) for name in order})
    optimizer.apply_gradients({name: np.full(2, "qv".index(name) - 2.0) for name in order}, params)
    return params, optimizer


def means(optimizer, params):
    return {
        name: round(float(x[0]), 3) for name, x in optimizer.state(params)["Adam"]["mean"].items()
    }


@pytest.mark.parametrize("form", ["state", "variables", "variables alone"])
def test_each_weight_gets_its_own_state_back(form, tmp_path):
    def nest(params, optimizer):
        state = optimizer.state(params) if form == "state" else list(optimizer.variables)
        return {"optimizer": state} | ({} if form == "variables alone" else {"params": params})

    autocast.save(tmp_path / "run", nest(*stepped(Adam())), metadata={"note": "mine"})
    params, optimizer = autocast.as_variables({"q": np.zeros(2), "v": np.zeros(2)}), Adam()
    optimizer.build(params)
    autocast.restore(tmp_path / "run", nest(params, optimizer))
    assert means(optimizer, params) == {"q": -0.2, "v": -0.1}
    assert autocast.load_metadata(tmp_path / "run") == {"note": "mine"}


@pytest.mark.parametrize("names", [(None, None), ("dense", "dense_1")])
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_listed_state_finds_weights_whose_names_do_not_tell(names, dtype, tmp_path):
    def made(order):
        return {
            key: autocast.Variable(np.zeros(2), dtype=dtype, name=name)
            for key, name in zip(order, names, strict=True)
        }

    params, saved = made("vq"), Adam()
    saved.apply_gradients({"v": np.full(2, 1.0), "q": np.full(2, -2.0)}, params)
    autocast.save(tmp_path / "weights", params)
    autocast.save(tmp_path / "state", saved.variables)
    (optimizer := Adam()).build(params := made("qv"))
    if names[0] is None:
        with pytest.raises(ValueError, match="restore the weights first"):
            autocast.restore(tmp_path / "state", optimizer.variables)
    autocast.restore(tmp_path / "weights", params)
    autocast.restore(tmp_path / "state", optimizer.variables)
    assert means(optimizer, params) == {"q": -0.2, "v": 0.1}


def test_state_has_the_rate_the_scale_and_the_counts(tmp_path):
    params, saved = stepped(LossScaleOptimizer(Adam(0.5), initial_scale=64))
    saved.apply_gradients({"v": np.full(2, np.nan), "q": None}, params)
    saved.learning_rate = 0.125
    autocast.save(tmp_path / "run", saved.state(params))
    plain, scheduled = Adam(), Adam(lambda step: step + 1)
    for optimizer in (plain, scheduled):
        autocast.restore(tmp_path / "run", optimizer.state(params))
    assert (plain.learning_rate, scheduled.learning_rate) == (0.125, 2)
    wrapped = LossScaleOptimizer(plain)
    assert (wrapped.loss_scale, wrapped.iterations, wrapped.skipped_steps) == (32, 1, 1)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("form", ["state", "variables"])
@pytest.mark.parametrize("other", [lambda: RMSprop(momentum=0.9), AdamW, SGD])
def test_another_optimizers_state_is_refused(other, form, partial, tmp_path):
    def nest(params, optimizer):
        return optimizer.state(params) if form == "state" else optimizer.variables

    params, saved = stepped(Adam())
    autocast.save(tmp_path / "run", nest(params, saved))
    (optimizer := other()).build(params)
    with pytest.raises(ValueError, match=r"Adam|missing"):
        autocast.restore(tmp_path / "run", nest(params, optimizer), partial=partial)
    assert not any(x.numpy().any() for x in optimizer.variables)


def test_the_state_of_other_weights_is_refused(tmp_path):
    params, saved = stepped(Adam())[0], Adam()
    saved.build(params["v"])
    autocast.save(tmp_path / "run", [params, saved.variables])
    (optimizer := Adam()).build(params["q"])
    with pytest.raises(ValueError, match="for the variables that the saved one had"):
        autocast.restore(tmp_path / "run", [params, optimizer.variables])
    (optimizer := Adam()).build(params["v"])
    autocast.restore(tmp_path / "run", [params, optimizer.variables])


@pytest.mark.parametrize("name", ["listed_state_0.1", "listed_state_roles_v1"])
@pytest.mark.parametrize("partial", [False, True])
def test_stored_lists_of_state_open_whole(name, partial):
    """Both files hold ``{"params": params, "optimizer": optimizer.variables}`` of `stepped`."""

    def restore(optimizer):
        nest = {"params": params, "optimizer": optimizer.variables}
        autocast.restore(ROOT / f"tests/release/{name}.safetensors", nest, partial=partial)

    params, optimizer = autocast.as_variables({"v": np.zeros(2), "q": np.zeros(2)}), Adam()
    with pytest.raises(ValueError, match=r"build\(variables\) first"):
        restore(optimizer)
    (other := RMSprop(momentum=0.9)).build(params)
    with pytest.raises(ValueError, match=r"square|RMSprop"):
        restore(other)
    optimizer.build(params)
    restore(optimizer)
    assert (means(optimizer, params), optimizer.iterations) == ({"q": -0.2, "v": -0.1}, 1)


def test_a_save_by_another_thread_has_a_whole_step(tmp_path):
    params = autocast.as_variables([np.zeros(1) for _ in range(8)])
    optimizer, done = SGD(1, momentum=1), threading.Event()

    def steps():
        try:
            for _ in range(300):
                optimizer.apply_gradients([np.ones(1)] * 8, params)
        finally:
            done.set()

    def saves():
        while not done.is_set():
            autocast.save(tmp_path / "run", {"w": params, "o": optimizer.state(params)})
            found = autocast.load(tmp_path / "run")
            n = found["o.SGD.iterations"]
            assert {found[f"o.SGD.velocity.{i}"][0] for i in range(8)} == {float(n)}
            assert {found[f"w.{i}"][0] for i in range(8)} == {-n * (n + 1) / 2}

    in_threads(steps, saves)
