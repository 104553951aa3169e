"""Mixed precision for NumPy.

Weights live in float32. Inside a scope they read as float16, bfloat16 or float8, and plain NumPy
code computes on them with one rounding per operation.

>>> import numpy as np
>>> w = create_autocast_variable(Variable(np.ones((4096, 2), np.float32)))
>>> with enable_auto_cast_variables("bfloat16"):
...     np.ones((1, 4096)) @ w
Array([[4096, 4096]], dtype=bfloat16)
"""

from autocast import distribute, layers, nn, train
from autocast._audit.audit import audit
from autocast._audit.findings import Finding
from autocast._audit.report import Report
from autocast._autodiff.custom import custom_gradient
from autocast._autodiff.gradients import stop_gradient, value_and_grad
from autocast._autodiff.recompute import recompute
from autocast._calibration.calibrate import calibrate
from autocast._calibration.result import Calibration
from autocast._checkpoint.reading import load, load_metadata, restore
from autocast._checkpoint.writing import save
from autocast._numerics.config import show_config
from autocast._numerics.dispatch.array import Array
from autocast._numerics.dispatch.casting import cast
from autocast._numerics.dispatch.quantized import QuantizedArray
from autocast._numerics.dispatch.quantizing import quantize
from autocast._numerics.formats import Format, is_floating
from autocast._numerics.kernels.threads import get_num_threads, set_num_threads
from autocast._variables.factory import as_variables, create_autocast_variable
from autocast._variables.full_precision import full_precision
from autocast._variables.policy import Policy, global_policy, set_global_policy
from autocast._variables.scope import current_dtype, enable_auto_cast_variables
from autocast._variables.sparse import IndexedSlices
from autocast._variables.values import convert_to_array
from autocast._variables.variable import Variable
from autocast._variables.wrap_weights import wrap_weights
from autocast._variables.wrapper import AutoCastVariable

__version__ = "0.2.0"

__all__ = [
    "Array",
    "AutoCastVariable",
    "Calibration",
    "Finding",
    "Format",
    "IndexedSlices",
    "Policy",
    "QuantizedArray",
    "Report",
    "Variable",
    "as_variables",
    "audit",
    "calibrate",
    "cast",
    "convert_to_array",
    "create_autocast_variable",
    "current_dtype",
    "custom_gradient",
    "distribute",
    "enable_auto_cast_variables",
    "full_precision",
    "get_num_threads",
    "global_policy",
    "is_floating",
    "layers",
    "load",
    "load_metadata",
    "nn",
    "quantize",
    "recompute",
    "restore",
    "save",
    "set_global_policy",
    "set_num_threads",
    "show_config",
    "stop_gradient",
    "train",
    "value_and_grad",
    "wrap_weights",
]
