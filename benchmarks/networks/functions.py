"""The functions that the networks are made of: by hand, from `autocast.nn`, and from torch.

Images are ``(batch, channels, rows, columns)``, and heads ``(batch, places, heads, features)``.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, expit, softmax

from autocast import nn
from benchmarks.peers import torch


class ByHand:
    """Plain NumPy and SciPy, as people write them with no thought of precision."""

    concatenate = staticmethod(np.concatenate)

    def linear(self, x, weight, bias=None):
        y = x.reshape(-1, x.shape[-1]) @ weight.T
        return (y if bias is None else y + bias).reshape(*x.shape[:-1], -1)

    def softmax(self, x):
        return softmax(x, axis=-1)

    def layer_norm(self, x, weight, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias

    def rms_norm(self, x, weight):
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-5) * weight

    def gelu(self, x):
        return x * 0.5 * (1 + erf(x * 0.5**0.5))

    def silu(self, x):
        return x * expit(x)

    def relu(self, x):
        return np.maximum(x, 0)

    def attention(self, q, k, v, mask=None, is_causal=False):
        (batch, places, heads, size), groups = q.shape, k.shape[2]
        q = q.transpose(0, 2, 1, 3).reshape(batch, groups, -1, size)
        scores = (q @ k.transpose(0, 2, 3, 1)).reshape(batch, heads, places, -1) * size**-0.5
        mask = np.tri(places, dtype=bool) if is_causal else mask
        shares = self.softmax(scores if mask is None else np.where(mask, scores, -1e4))
        mixed = shares.reshape(batch, groups, -1, k.shape[1]) @ v.transpose(0, 2, 1, 3)
        return mixed.reshape(batch, heads, places, size).transpose(0, 2, 1, 3)

    def conv(self, x, weight, bias, stride):
        pad = (weight.shape[-1] // 2,) * 2
        x = np.pad(x.transpose(0, 2, 3, 1), ((0, 0), pad, pad, (0, 0)))
        windows = sliding_window_view(x, weight.shape[2:], (1, 2))[:, ::stride, ::stride]
        return (np.tensordot(windows, weight, ((3, 4, 5), (1, 2, 3))) + bias).transpose(0, 3, 1, 2)

    def max_pool(self, x):
        rows = np.maximum(x[:, :, ::2], x[:, :, 1::2])
        return np.maximum(rows[..., ::2], rows[..., 1::2])


class WithNN(ByHand):
    def layer_norm(self, x, weight, bias):
        return nn.layer_norm(x, weight.shape, weight, bias)

    def rms_norm(self, x, weight):
        return nn.rms_norm(x, weight.shape, weight, 1e-5)

    def gelu(self, x):
        return nn.gelu(x, approximate=False)

    def attention(self, q, k, v, mask=None, is_causal=False):
        return nn.dot_product_attention(q, k, v, mask=mask, is_causal=is_causal)

    def conv(self, x, weight, bias, stride):
        return nn.conv(x, weight, bias, stride, weight.shape[-1] // 2)

    silu = staticmethod(nn.silu)


class InTorch:
    def __getattr__(self, name):
        return getattr(torch.nn.functional, name)

    def concatenate(self, parts, axis):
        return torch.cat(parts, axis)

    def layer_norm(self, x, weight, bias):
        return torch.nn.functional.layer_norm(x, weight.shape, weight, bias)

    def rms_norm(self, x, weight):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-5)

    def attention(self, q, k, v, mask=None, is_causal=False):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": is_causal, "enable_gqa": bool(q.shape[2] != k.shape[2])}
        return self.scaled_dot_product_attention(*heads, mask, **options).transpose(1, 2)

    def conv(self, x, weight, bias, stride):
        return self.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    def max_pool(self, x):
        return self.max_pool2d(x, 2)


class ForExport(InTorch):
    def rms_norm(self, x, weight):
        return x / (x.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * weight

    def attention(self, q, k, v, mask=None, is_causal=False):
        """The exporter takes no grouped heads."""
        if (repeats := int(q.shape[2]) // int(k.shape[2])) > 1:
            k, v = (x.repeat_interleave(repeats, 2) for x in (k, v))
        return super().attention(q, k, v, mask, is_causal)
