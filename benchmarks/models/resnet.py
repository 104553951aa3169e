"""ResNet-18 on timm's weights, and crops of the photographs that come with two libraries."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def windows(x, size, stride):
    pad = (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), pad, pad, (0, 0)))
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def conv_and_norm(w, conv, norm, x, stride=1):
    kernel = w[f"{conv}.weight"]
    y = np.tensordot(windows(x, kernel.shape[-1], stride), kernel, ((3, 4, 5), (1, 2, 3)))
    gain = w[f"{norm}.weight"] / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
    return (y - w[f"{norm}.running_mean"]) * gain + w[f"{norm}.bias"]


def logits(w, images):
    x = np.maximum(conv_and_norm(w, "conv1", "bn1", (images - MEAN) / DEVIATION, 2), 0)
    x = windows(x, 3, 2).max((4, 5))
    for block in (f"layer{i}.{j}." for i in range(1, 5) for j in range(2)):
        stride = 1 + (f"{block}downsample.0.weight" in w)
        y = np.maximum(conv_and_norm(w, f"{block}conv1", f"{block}bn1", x, stride), 0)
        if stride > 1:
            x = conv_and_norm(w, f"{block}downsample.0", f"{block}downsample.1", x, stride)
        x = np.maximum(x + conv_and_norm(w, f"{block}conv2", f"{block}bn2", y), 0)
    return x.mean((1, 2)) @ w["fc.weight"].T + w["fc.bias"]


def photographs():
    """Return scikit-learn's temple and flower, and matplotlib's portrait."""
    from matplotlib import cbook, image
    from sklearn.datasets import load_sample_images

    portrait = image.imread(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    return [*load_sample_images().images, portrait]


def crops(photograph, count, seed, side=224):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, np.subtract(photograph.shape[:2], side), (count, 2))
    return np.float32([photograph[i : i + side, j : j + side] for i, j in corners]) / 255
