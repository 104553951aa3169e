"""The order and the paths of a layer's weights are part of the format of its files."""

import collections

from hypothesis import given
from hypothesis import strategies as st

from autocast import Variable, layers, train

Pair = collections.namedtuple("Pair", "a b")
nests = st.recursive(
    st.sampled_from([None, *(Variable(1.0) for _ in range(6))]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from(["b", "a", 10, 2]), inner),
        inner.map(lambda shared: [[shared], shared]),
    ),
)


def listed(nest, path):
    if isinstance(nest, dict):
        keys = [key for key in (2, 10, "a", "b") if key in nest]
    elif isinstance(nest, list | tuple):
        keys = range(len(nest))
    else:
        return [] if nest is None else [(path, nest)]
    return [pair for key in keys for pair in listed(nest[key], f"{path}.{key}")]


@given(nests, nests)
def test_weights_go_by_their_first_paths(z, a):
    layer, first = layers.Layer(), {}
    layer.z, layer._a = z, a
    for path, variable in listed(z, "z") + listed(a, "a"):
        first.setdefault(id(variable), path)
    assert [(id(v), path) for path, v, _ in layer._entries()] == list(first.items())


trees = st.recursive(
    st.booleans(),  # a variable, and whether it is trainable
    lambda inner: st.tuples(
        st.sampled_from([layers.Layer, train.Model]), st.booleans(), st.lists(inner, max_size=4)
    ),
)


def grown(tree, trains=True):
    """Return a variable or a layer, and its weights in Keras's order with whether they train."""
    if isinstance(tree, bool):
        return (variable := Variable(1.0, trainable=tree)), [(id(variable), trains and tree)]
    cls, trainable, branches = tree
    layer, parts = cls(trainable=trainable), [grown(x, trains and trainable) for x in branches]
    layer.parts = [part for part, _ in parts]
    own = [
        found[0]
        for flag in (True, False)
        for x, (_, found) in zip(branches, parts, strict=True)
        if x is flag
    ]
    within = [x for part, found in parts if not isinstance(part, Variable) for x in found]
    if cls is train.Model:
        return layer, within + own
    return layer, [x for flag in (True, False) for x in own + within if x[1] is flag]


@given(st.lists(trees, max_size=3))
def test_a_model_lists_its_layers_weights_first_and_a_layer_its_trainable_ones(branches):
    model, expected = grown((train.Model, True, branches))
    assert [(id(v), trains) for _, v, trains in model._entries()] == expected


def test_a_list_that_holds_itself():
    layer = layers.Layer()
    layer.items = [Variable(1.0)]
    layer.items.append(layer.items)
    assert len(layer.weights) == 1
