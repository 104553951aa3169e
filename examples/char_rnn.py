"""A character RNN with a hand-written backward pass and Adagrad, trained in three precisions.

    python examples/char_rnn.py

The comments mark what differs from a float32 program.
"""

import numpy as np

import autocast

TEXT = (
    "a river rises in the hills and reaches the sea forty miles later. in spring, when the snow "
    "melts, it can carry away fences, sheds and whole fields of young wheat. "
)
ALPHABET = sorted(set(TEXT))
IDS = [ALPHABET.index(character) for character in TEXT]
HIDDEN, UNROLLED, RATE = 48, 15, 0.05


@autocast.full_precision(cast_back=False)  # the loss stays in float32
def softmax(logits):
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def loss_and_gradients(weights, inputs, targets, state, scale=1):
    w_in, w_state, w_out, bias = weights
    loss, steps = 0, []
    for given, wanted in zip(inputs, targets, strict=True):
        x = np.zeros((len(ALPHABET), 1))
        x[given] = 1
        previous, z = state, np.dot(w_in, x) + np.dot(w_state, state) + bias
        state = np.tanh(z)
        p = softmax(np.dot(w_out, state))
        loss -= np.log(p[wanted, 0])
        p[wanted] -= 1
        steps.append((x, previous, z, state, p * scale))  # the backward pass starts scaled

    gradients = d_in, d_state, d_out, d_bias = [np.zeros_like(w) for w in weights]
    carried = 0
    for x, previous, z, h, d_logits in reversed(steps):
        d_out += np.dot(d_logits, h.T)
        slope = 1 - np.tanh(z, dtype=np.float32) ** 2  # not from h, which has rounded to 1
        d_z = slope * (np.dot(w_out.T, d_logits) + carried)
        d_in += np.dot(d_z, x.T)
        d_state += np.dot(d_z, previous.T)
        d_bias += d_z
        carried = np.dot(w_state.T, d_z)
    return loss / len(inputs), gradients, state


def first_weights():
    shapes = [(HIDDEN, len(ALPHABET)), (HIDDEN, HIDDEN), (len(ALPHABET), HIDDEN), (HIDDEN, 1)]
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.01, shape) for shape in shapes]


def train(dtype, epochs=80):
    """Return the mean loss of the last pass over the text."""
    weights = autocast.as_variables(first_weights())  # float32 masters
    memories = [np.zeros_like(w) for w in weights]
    scaling = autocast.train.LossScale()  # which only float16 needs
    with autocast.enable_auto_cast_variables(dtype), np.errstate(over="ignore", invalid="ignore"):
        for _ in range(epochs):
            state, losses = np.zeros((HIDDEN, 1), np.float32), []
            for start in range(0, len(IDS) - 1, UNROLLED):
                ids = IDS[start : start + UNROLLED + 1]
                loss, gradients, state = loss_and_gradients(
                    weights, ids[:-1], ids[1:], state, scaling.loss_scale
                )
                losses.append(loss)
                if (gradients := scaling.unscale_and_update(gradients)) is None:  # before the clip
                    continue
                for w, gradient, memory in zip(weights, gradients, memories, strict=True):
                    np.clip(gradient, -5, 5, out=gradient)
                    memory += gradient * gradient
                    w -= RATE * gradient / np.sqrt(memory + 1e-8)
    return float(np.mean(losses))


if __name__ == "__main__":
    for dtype in ("float32", "float16", "bfloat16"):
        print(f"{dtype:10}loss {train(dtype):.3f}")
