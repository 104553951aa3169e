"""A layer or a variable that a call uses is among the weights, or else there is an error."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
from support import F32, assert_same

import autocast
from autocast import Variable, layers, train
from autocast.layers import Dense, Layer

X, Y = np.ones((4, 2), F32), np.zeros((4, 2), F32)


@dataclasses.dataclass
class Record:
    part: object


class Slots:
    __slots__ = ("part",)

    def __init__(self, part):
        self.part = part

    def apply(self, x):
        return self.part(x)


def in_globals(part):
    return eval("lambda x: part(x)", {"part": part})


# Each gives what a model is to keep, and how the model gets at the part in that.
HIDING_PLACES = {
    "namespace": (lambda part: types.SimpleNamespace(part=part), lambda kept: kept.part),
    "deque": (lambda part: collections.deque([part]), lambda kept: kept[0]),
    "set": (lambda part: {part}, lambda kept: next(iter(kept))),
    "dataclass": (lambda part: [Record(part)], lambda kept: kept[0].part),
    "slots": (Slots, lambda kept: kept.part),
    "partial": (functools.partial, lambda kept: kept),
    "bound method": (lambda part: Slots(part).apply, lambda kept: kept),
    "closure": (lambda part: layers.Lambda(lambda x: part(x)), lambda kept: kept),
    "globals": (lambda part: layers.Lambda(in_globals(part)), lambda kept: kept),
}
PARTS = {
    "layer": lambda: (dense := Dense(2, name="part"), dense),
    "model": lambda: (model := train.Sequential([Dense(2)], name="part"), model),
    "variable": lambda: (w := Variable(np.ones(2, F32), name="part"), lambda x: x * w),
    "rows": lambda: (w := Variable(np.ones((3, 2), F32), name="part"), lambda x: x * w[1]),
    "view": lambda: (w := Variable(np.eye(2, dtype=F32), name="part"), lambda x: x @ w.T),
}


class Net(train.Model):
    def __init__(self, forward, **attributes):
        super().__init__(name="net")
        self.forward, self.head = forward, Dense(2)
        vars(self).update(attributes)
        self.compile(train.SGD(0.1), "mse")

    def call(self, x, training=False):
        return self.head(self.forward(self, x, training))


def values_of(part):
    return part.numpy() if isinstance(part, Variable) else part.get_weights()[0]


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_hidden_part_is_refused_until_an_attribute_holds_it(place, kind, tmp_path):
    (part, function), (hide, find) = PARTS[kind](), HIDING_PLACES[place]
    model = Net(lambda self, x, _: find(self.kept)(x), kept=hide(function))
    model(X)
    before, head = values_of(part), values_of(model.head)
    for use in (
        lambda: model.fit(X, Y, verbose=0),
        lambda: model.save_weights(tmp_path / "w"),
        lambda: model.trainable_weights,
    ):
        with pytest.raises(ValueError, match=r"'net' uses the \w+ 'part'.*keep it in an attribute"):
            use()
    assert_same(values_of(model.head), head)
    model.part = part
    model.fit(X, Y, verbose=0)
    model.save_weights(tmp_path / "w")
    assert (values_of(part) != before).any()
    assert any(name.startswith("weights.part") for name in autocast.load(tmp_path / "w"))


@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_part_that_only_training_uses_is_found_before_the_first_update(kind, replicas):
    with autocast.distribute.MirroredStrategy(replicas).scope():
        _, function = PARTS[kind]()
        model = Net(lambda self, x, training: function(x) if training else x)
    for _ in range(3):
        model.predict(X, verbose=0)
    head = values_of(model.head)
    with pytest.raises(ValueError, match="'part' but does not hold it"):
        model.fit(X, Y, verbose=0)
    assert_same(values_of(model.head), head)


@pytest.mark.parametrize(
    "part",
    [
        lambda: layers.Dropout(0.5),
        lambda: layers.ActivityRegularization(1.0),
        lambda: layers.Discretization([0.0]),
        lambda: layers.BatchNormalization(center=False, scale=False),
    ],
)
def test_state_that_is_not_trained_counts_too(part):
    hidden = part()
    layer = layers.Lambda(lambda x: hidden(x))
    layer(X)
    with pytest.raises(ValueError, match=hidden.name):
        layer.get_weights()
    layer.hidden = hidden
    assert len(layer.weights) == len(hidden.weights)


def test_a_model_that_has_only_been_built_knows_its_strays():
    dense = Dense(2, name="part")
    model = train.Sequential([layers.InputLayer((2,)), Dense(2)])
    model.add(layers.Lambda(lambda x: dense(x) @ model.layers[0].kernel.T))
    with pytest.raises(ValueError, match="'part'"):
        model.get_weights()
    model.layers[1].dense = dense
    assert len(model.weights) == 4


def test_what_is_frozen_may_stay_outside():
    teacher = train.Sequential([layers.Reshape((1, 2)), layers.LSTM(2), layers.Dropout(0.1)])
    model = Net(lambda self, x, _: autocast.stop_gradient(teacher(x)))
    with pytest.raises(ValueError, match="set its trainable to False"):
        model.fit(X, Y, verbose=0)
    teacher.trainable = False
    model.fit(X, Y, epochs=3, verbose=0)
    assert (len(model.weights), model.optimizer.iterations) == (2, 3)
    teacher.trainable = True
    with pytest.raises(ValueError, match="does not hold it"):
        model.fit(X, Y, verbose=0)

    def with_temperature(temperature):
        return Net(lambda self, x, _: x / temperature).fit(X, Y, verbose=0)

    with pytest.raises(ValueError, match="make it with trainable=False"):
        with_temperature(Variable(2.0))
    with_temperature(Variable(2.0, trainable=False))


def test_what_loses_nothing_is_no_stray():
    class Scaled(Layer):
        def call(self, x, factor, dense):
            return dense(x * factor)

    scaled, relu = Scaled(), layers.ReLU()
    scaled(Variable(X), Variable(2.0), dense=Dense(2))
    assert scaled.weights == []

    def forward(self, x, _):
        x = layers.Add()([relu(x), layers.Dropout(0.5)(x) @ self.tied.transpose()])
        return train.Sequential([self.head])(x)

    model = Net(forward, tied=Variable(np.eye(2, dtype=F32)))
    model.fit(X, Y, epochs=3, verbose=0)
    old, model.head = model.head, Dense(2)
    assert len(model.weights) == 1 and old.built


def keeping(make, use=lambda part, x: part(x)):
    def forward(self, x, training):
        self.part = make(self)
        return use(self.part, x)

    return forward


def only_in_training(forward):
    return lambda self, x, training: forward(self, x, training) if training else x


MADE_ANEW = [
    lambda self, x, _: Dense(2)(x),
    lambda self, x, _: Dense(2, trainable=False)(x),
    lambda self, x, _: train.Sequential([Dense(2)])(x),
    lambda self, x, _: layers.Dropout(0.5, seed=1)(x),
    lambda self, x, _: layers.ActivityRegularization(1.0)(x),
    lambda self, x, _: x * self.add_weight("gain"),
    keeping(lambda self: Dense(2)),
    keeping(lambda self: Variable(2.0), np.multiply),
]


@pytest.mark.parametrize("forward", MADE_ANEW)
def test_what_each_call_makes_anew_is_refused(forward):
    model = Net(forward)
    with pytest.raises(ValueError, match="make it once, in __init__ or build"):
        model(X), model(X)


@pytest.mark.parametrize("forward", [*MADE_ANEW, lambda self, x, _: x * Variable(2.0)])
def test_what_each_training_step_makes_anew_is_refused(forward):
    model = Net(only_in_training(forward))
    for _ in range(3):
        model(X)
    with pytest.raises(ValueError, match="keep it in an attribute"):
        model.fit(X, Y, batch_size=1, verbose=0)


def test_what_is_made_once_and_kept_trains():
    def forward(self, x, training):
        if training not in self.parts:
            self.parts[training] = Dense(2, kernel_initializer="ones"), Variable(2.0)
        dense, gain = self.parts[training]
        return gain * dense(x)

    model = Net(forward, parts={})
    model(X)
    model.fit(X, Y, batch_size=2, verbose=0)
    assert len(model.weights) == 8
    assert [(dense.kernel == 1).all() for dense, _ in model.parts.values()] == [True, False]
