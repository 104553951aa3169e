"""A subclass of `Optimizer` needs only its formula."""

import numpy as np
import pytest
from own_parts import Adagrad, Lamb, Lion
from support import BF16, F16, F32, assert_same, scope, wrapper

import autocast
from autocast import IndexedSlices, Variable, layers, train

OWN = pytest.mark.parametrize("cls", [Lion, Adagrad, Lamb])


def in_float64(cls, w, gradients, decay):
    m, v, total = 0, 0, 0.1
    for t, g in enumerate(gradients, 1):
        if cls is Lion:
            step, m = np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g
        elif cls is Adagrad:
            step = g / np.sqrt((total := total + g * g) + 1e-7)
        else:
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            step = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-6) + 0.01 * w
            step = step * np.sqrt(np.sum(w * w) / np.sum(step * step))
        w = w - 0.1 * (step + decay * w)
    return w


@OWN
@pytest.mark.parametrize("shape", [(), (5, 2), (300, 256)])  # The last is large enough to fuse.
def test_formulas_with_clipping_decay_and_skips(cls, shape):
    start, *gradients = np.random.default_rng(0).normal(size=(4, *shape)).astype(F32)
    w, optimizer = wrapper(start), cls(0.1, weight_decay=0.2, clipvalue=1)
    for gradient in gradients:
        with scope(BF16):
            assert not optimizer.apply_gradients(gradient * np.nan, w)
            assert optimizer.apply_gradients(gradient, w)
    expected = in_float64(cls, start.astype(float), np.clip(gradients, -1, 1).astype(float), 0.2)
    np.testing.assert_allclose(w.numpy(), expected, atol=2e-6)
    assert (optimizer.iterations, optimizer.skipped_steps) == (3, 3)


@pytest.mark.parametrize("base", [train.Optimizer, train.SGD])
def test_a_rule_with_no_slots_gets_whole_arrays_once(base):
    seen = []

    class Centred(base):
        def compute_step(self, gradient, weight, slots, learning_rate):
            seen.append((type(gradient), gradient.dtype, weight.dtype, weight.shape))
            return gradient - gradient.mean()

    w = Variable(np.ones((2, 1 << 16)), dtype=BF16)
    Centred(1).apply_gradients(IndexedSlices(np.ones((1, 1 << 16)), [0]), w)
    assert seen == [(np.ndarray, F32, F32, w.shape)]
    assert w.numpy()[:, 0].tolist() == [0.5, 1.5]


def test_work_in_place_reaches_neither_the_caller_nor_a_skipped_step():
    w, optimizer, gradient = Variable([1.0]), Adagrad(1, 7), np.float32([3])
    total = optimizer.state({"w": w})["Adagrad"]["total"]["w"]
    assert not optimizer.apply_gradients(np.float32([1e30]), w)  # Its square overflows.
    assert optimizer.apply_gradients(gradient, w)
    assert (gradient[0], total[0], w[0]) == (3, 16, 0.25)


def test_a_float16_loss_is_scaled():
    w, x = wrapper([1.0], F32), np.float32([1e-4])
    with scope(F16):
        assert Lion(0.5).minimize(lambda: np.sum(w * 1e-4 * 1e-4 * 1e3).astype(F32) * x[0], w)
    assert w.numpy() == 0.5


@pytest.mark.parametrize(
    ("slots", "step", "error", "text"),
    [
        (["m"], lambda g, w, s: g, TypeError, "must return a dict"),
        ({"a.b": 0}, lambda g, w, s: g, ValueError, "use an identifier"),
        ({"iterations": 0}, lambda g, w, s: g, ValueError, "use an identifier"),
        ({"m": np.nan}, lambda g, w, s: g, ValueError, "the slot 'm'"),
        ({}, lambda g, w, s: None, ValueError, "gave None as the step"),
        ({}, lambda g, w, s: g[:, None], ValueError, r"shape \(2, 1\) as the step"),
        ({}, lambda g, w, s: s.setdefault("m", g), ValueError, "name each one there"),
        ({"m": 0}, lambda g, w, s: s.update(m=1) or g, ValueError, "as the slot 'm'"),
        ({}, lambda g, w, s: w.__isub__(g), ValueError, "read-only"),
    ],
)
def test_a_faulty_hook_changes_nothing(slots, step, error, text):
    hooks = {"initial_slots": lambda _: slots, "compute_step": lambda _, *args: step(*args[:3])}
    w, optimizer = Variable([1.0, 2]), type("Faulty", (train.Optimizer,), hooks)(1)
    with pytest.raises(error, match=text):
        optimizer.apply_gradients(np.ones(2), w)
    assert (w.numpy().tolist(), len(optimizer.variables), optimizer.iterations) == ([1, 2], 1, 0)


def test_missing_hooks_are_named():
    with pytest.raises(NotImplementedError, match="must define compute_step"):
        train.Optimizer(1).apply_gradients(1.0, Variable(1.0))
    with pytest.raises(TypeError, match="define compute_step"):
        type("FromKeras", (train.Adam,), {"update_step": print})


X = np.random.default_rng(0).normal(size=(9, 2)).astype(F32)


def compiled(cls, policy="mixed_float16"):
    np.random.seed(0)  # noqa: NPY002
    model = train.Sequential([layers.InputLayer((2,)), layers.Dense(2, dtype=policy)])
    schedule = train.schedules.CosineDecay(0.01, 8, warmup_target=0.1, warmup_steps=4)
    model.compile(cls(schedule), "mse")
    return model


def fitted(model, epochs, first=0):
    model.fit(X, X[:, ::-1], 4, epochs, 0, initial_epoch=first)
    return np.concatenate([x.ravel() for x in model.get_weights()])


@OWN
def test_resuming(cls, tmp_path):
    def nest(model):
        return {"w": model.weights, "optimizer": model.optimizer.state(model.weights)}

    expected, first = fitted(compiled(cls), 4), compiled(cls)
    fitted(first, 2)
    first.save_weights(tmp_path / "a", include_optimizer=True)
    (second := compiled(cls)).load_weights(tmp_path / "a")
    assert_same(fitted(second, 4, 2), expected)

    def steps(model, count):
        for _ in range(count):
            model.optimizer.minimize(lambda: np.mean((model(X) - X) ** 2), model.weights)
        return model.get_weights()[0]

    autocast.save(tmp_path / "b", nest(first))
    autocast.restore(tmp_path / "b", nest(third := compiled(cls)))
    assert_same(steps(third, 3), steps(first, 3))


def test_a_file_from_before_the_first_step_gives_back_the_initial_slots(tmp_path):
    (model := compiled(Adagrad)).save_weights(tmp_path / "a", include_optimizer=True)
    expected = fitted(model, 2)
    model.load_weights(tmp_path / "a")
    assert_same(fitted(model, 2), expected)


@OWN
def test_replicas(cls):
    with autocast.distribute.MirroredStrategy(2).scope():
        model = compiled(cls, "float32")
    np.testing.assert_allclose(fitted(model, 2), fitted(compiled(cls, "float32"), 2), atol=1e-6)


def test_a_hook_may_use_one_buffer_for_every_variable():
    class Summing(train.Optimizer):
        buffer = np.empty(1, F32)

        def initial_slots(self):
            return {"total": 0}

        def compute_step(self, gradient, weight, slots, learning_rate):
            slots["total"] = np.add(slots["total"], gradient, out=self.buffer)
            return slots["total"]

    variables, optimizer = [Variable([0.0]), Variable([0.0])], Summing(1)
    for _ in range(2):
        optimizer.apply_gradients([np.float32([1]), np.float32([10])], variables)
    assert [v.item() for v in variables] == [-(1 + 2), -(10 + 20)]
