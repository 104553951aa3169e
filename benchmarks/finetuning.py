"""A step of examples/lora.py beside torch's: time, peak memory, and how their losses compare.

python -m benchmarks.finetuning
"""

import functools
import multiprocessing
import sys
from pathlib import Path

import numpy as np

import autocast
from benchmarks import memory, report, timing

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import lora

STEPS, RATE = 60, 2e-3


def options_for(dtype, weights, tokens):
    arguments = f"--dtype {dtype} --tokens {tokens}" + (f" --weights {weights}" if weights else "")
    return lora.make_parser().parse_args(arguments.split())


def ours(dtype, weights=None, *, tokens):
    """Return a function that takes a step on a batch, and gives its loss."""
    model = lora.prepare(options_for(dtype, weights, tokens))[0]
    return functools.partial(lora.take_step, model, lora.optimizer_for(STEPS, RATE), dtype=dtype)


def in_torch(dtype, weights=None, checkpoints=False, *, tokens):
    """The same, for the example's frozen weights as they decode. Adapters have float32 masters."""
    import torch
    from torch.nn import functional
    from torch.utils.checkpoint import checkpoint

    torch.set_num_threads(autocast.get_num_threads())
    model = lora.prepare(options_for(dtype, weights, tokens))[0]
    w = {
        name: torch.from_dlpack(autocast.cast(x, dtype, copy=False))
        for name, x in model.weights.items()
    }
    adapters = {
        name: [torch.tensor(pair[part].numpy(), requires_grad=True) for part in ("down", "up")]
        for name, pair in model.adapters.items()
    }
    trained = [x for pair in adapters.values() for x in pair]
    optimizer = torch.optim.AdamW(trained, RATE, eps=1e-7, weight_decay=0.01)
    warmup, schedules = STEPS // 10, torch.optim.lr_scheduler
    stages = [
        schedules.LambdaLR(optimizer, lambda step: step / warmup),
        schedules.CosineAnnealingLR(optimizer, STEPS - warmup),
    ]
    schedule = schedules.SequentialLR(optimizer, stages, [warmup])

    def linear(name, x):
        return functional.linear(x, w[f"{name}.weight"].T, w[f"{name}.bias"])

    def norm(name, x):
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    def block(name, x):
        h, (down, up) = norm(f"{name}.ln_1", x), (part.to(x.dtype) for part in adapters[name])
        h = linear(f"{name}.attn.c_attn", h) + h @ down * lora.SCALE @ up
        heads = h.view(*x.shape[:2], 3, model.heads, -1).permute(2, 0, 3, 1, 4)
        h = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(f"{name}.attn.c_proj", h.transpose(1, 2).reshape(x.shape))
        h = functional.gelu(linear(f"{name}.mlp.c_fc", norm(f"{name}.ln_2", x)), approximate="tanh")
        return x + linear(f"{name}.mlp.c_proj", h)

    def surprise(x, targets):
        logits = functional.linear(norm("ln_f", x), w["wte.weight"])
        return functional.cross_entropy(logits.float(), targets, reduction="sum")

    @torch.enable_grad()
    def step(batch):
        ids, targets = torch.tensor(batch[:, :-1]), torch.tensor(batch[:, 1:].ravel())
        call = functools.partial(checkpoint, use_reentrant=False) if checkpoints else _call
        x = w["wte.weight"][ids] + w["wpe.weight"][: ids.shape[1]]
        for name in adapters:
            x = call(block, name, x)
        rows = lora.ROWS if checkpoints else len(targets)
        parts = zip(x.flatten(0, 1).split(rows), targets.split(rows), strict=True)
        loss = sum(call(surprise, *part) for part in parts) / len(targets)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        return loss.item()

    return step


def _call(function, *args):
    return function(*args)


SIDES = {
    "autocast, bfloat16": functools.partial(ours, "bfloat16"),
    "autocast, bfloat16 over q4_0": functools.partial(ours, "bfloat16", "q4_0"),
    "autocast, float16": functools.partial(ours, "float16"),
    "autocast, float32": functools.partial(ours, "float32"),
    "torch, bfloat16": functools.partial(in_torch, "bfloat16"),
    "torch, bfloat16 with checkpoints": functools.partial(in_torch, "bfloat16", None, True),
    "torch, float32": functools.partial(in_torch, "float32"),
}


@functools.cache
def batches(tokens):
    ids = lora.prepare(options_for("bfloat16", None, tokens))[1]
    return [lora.batch_of(ids, step, 1, tokens) for step in range(STEPS)]


def losses(make, tokens=232, count=STEPS):
    step = make(tokens=tokens)
    return np.array([step(batch) for batch in batches(tokens)[:count]])


def _peaks(side, batch):
    """Return the peak of loading and three steps: less the libraries, and of the whole process."""
    if side.startswith("torch"):
        import torch._dynamo  # noqa: F401  (which its optimizers import)
    import huggingface_hub._snapshot_download  # noqa: F401
    import tokenizers  # noqa: F401

    libraries = memory.resident("RssAnon")
    step = SIDES[side](tokens=batch.shape[1] - 1)
    for _ in range(3):
        step(batch)
    whole = memory.resident("VmHWM")
    return whole - memory.resident("RssFile") - libraries, whole


def main():
    report.print_titles(["Step", "Tokens", "Time", "Peak", "with the libraries"])
    for tokens in (232, 1024):
        batch = batches(tokens)[0]
        steps = {
            side: functools.partial(make(tokens=tokens), batch) for side, make in SIDES.items()
        }
        # As in training, the step that is timed follows another.
        rounds = 15 if tokens < 256 else 5
        seconds = timing.medians(steps, rounds, repeats_all=True, always_warms=True)
        for side in SIDES:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peaks = [report.cell([x], report.BYTES) for x in pool.apply(_peaks, (side, batch))]
            time = report.cell([seconds[side]], report.SECONDS)
            report.print_cells([side, str(tokens), time, *peaks])

    report.print_titles([f"{STEPS} steps", "Last ten losses", "Furthest from torch's float32"])
    expected = {x: losses(functools.partial(in_torch, "float32", x)) for x in (None, "q4_0")}
    for side in (side for side in SIDES if side.endswith(("16", "q4_0"))):
        found = losses(SIDES[side])
        furthest = np.abs(found - expected["q4_0" if "q4_0" in side else None]).max()
        report.print_cells([side, f"{found[-10:].mean():.4f}", f"{furthest:.4f}"])


if __name__ == "__main__":
    main()
