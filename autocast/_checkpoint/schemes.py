"""Recognises quantized models that autocast cannot decode, whose codes are not weights."""

import re
from collections import defaultdict
from collections.abc import Iterator

from autocast._checkpoint.dtypes import FLOAT8
from autocast._checkpoint.model_files import Checkpoint
from autocast._checkpoint.scales import DEQUANTIZED, scale_of
from autocast._checkpoint.tensor_file import unreadable

# Each row has the end of the codes' name, their dtype, the end of a name beside them, and the
# scheme. The first row that matches counts.
_SCHEMES = [
    ("qweight", r"[IU]\d+", "qzeros scales", "GPTQ or AWQ"),
    ("q_weight", "I32", "q_scale", "EXL2"),
    ("W_q", ".*", "scale meta", "HQQ or SINQ"),
    ("codes", r"I\d+", "codebooks", "AQLM"),
    ("blocks", "U8", "scales", "MXFP4 (packed FP4, as _blocks with _scales)"),
    ("weight_packed", "U8", "weight_scale", "packed FP4"),
    ("weight_packed", ".*", "weight_scale", "compressed-tensors' packed integers"),
    ("weight", ".*", "weight.absmax SCB", "bitsandbytes"),
    ("weight", "U32", "scales", "MLX's packed integers"),
    ("weight", "U8", "weight_scale_2 weight_global_scale", "packed FP4"),
    ("weight", "U8", "weight_scale", "BitNet or packed FP4"),
    ("", "[IU]8", "_scale_inv", "packed FP4"),
]
# These scale a layer's activations or a model's loss, not weights.
_OTHER_SCALES = re.compile(r"input|output|act|logit|loss|layer_?scale|^(q|k|v|kv|prob)_|_cache_")


def _named_schemes(codes: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    for name, code in codes.items():
        for end, dtype, others, scheme in _SCHEMES:
            if name.endswith(end) and re.fullmatch(dtype, code):
                beside = (name.removesuffix(end) + other for other in others.split())
                yield from ((name, other, scheme) for other in beside if other in codes)


def _unknown_scales(
    checkpoint: Checkpoint, codes: dict[str, str]
) -> Iterator[tuple[str, str, str]]:
    """Yield codes that lie beside something like a scale, which `scale_of` does not give."""
    known = {name: scale_of(checkpoint, name) for name in codes}
    applied = set(known.values())
    scales = defaultdict(list)  # by the layer or the tensor that they belong to
    for name in codes:
        owner, _, last = re.sub(r"(quant\w*)\.(?=\w+$)", r"\1_", name).rpartition(".")
        is_scale = re.search("scale|zero_point|g_idx", last.lower())
        if is_scale and name not in applied and not _OTHER_SCALES.search(last):
            scales[owner].append(name)
    for name, code in codes.items():
        owner, _, last = name.rpartition(".")
        if code in FLOAT8 and not re.search("bias|scale|zero_point", last):
            scheme = "float8 codes, with scales under a name that is not known"
        elif code == "F4":
            scheme = "packed FP4"
        elif re.fullmatch(r"[IU]\d+", code) and re.search("(weight|kernel|_proj|_q?data)$", last):
            scheme = "integer codes or packed FP4, with scales"
        else:
            continue
        for other in scales[owner] + scales[name]:
            if other.endswith("zero_point"):  # Some writers store zeros for a symmetric scheme.
                is_needed = bool(checkpoint.files[other].read(other, None).any())
            elif known[name]:
                is_needed = other.startswith(name)
            else:  # A model that was simply cast to float8 has its norms' scales in float8 too.
                is_needed = code not in FLOAT8 or codes[other] != code
            if is_needed:
                yield name, other, scheme


def refuse_unknown_schemes(checkpoint: Checkpoint) -> None:
    """Raise ValueError if to convert the model's tensors would pass off codes as weights."""
    codes = {name: file.entries[name].code for name, file in checkpoint.files.items()}
    if found := next(_named_schemes(codes), None) or next(_unknown_scales(checkpoint, codes), None):
        name, other, scheme = found
        raise unreadable(
            checkpoint.files[name].path,
            f"it is quantized as {scheme} ({name!r} beside {other!r}), which autocast cannot "
            f"convert. {DEQUANTIZED}",
        )
