"""Faults in how numbers, plain arrays and masters meet narrow arrays, for mutants.py."""

FAULTS = {
    "_numerics/dispatch/numbers.py": (
        "values/test_numbers.py values/test_promotion.py",
        ("a compared number is not rounded", "in_range, rounded, number", "False, rounded, number"),
        ("a tiny compared number is zero", " & (rounded != 0)", ""),
        ("a bound may round to one", "nearest == 1,", "nearest == np.nan,"),
        ("a bound may round to minus one", "nearest == -1,", "nearest == np.nan,"),
        ("where makes infinity finite", "np.isfinite(numbers) & ", ""),
        ("where's limit loses its sign", "np.copysign(limit, numbers)", "limit"),
    ),
    "_numerics/dispatch/promotion.py": (
        "values/test_promotion.py values/test_numbers.py",
        ("a NumPy scalar widens in a scope", "scope.narrow or scalar_type", "scalar_type"),
        ("a running total stalls", "Promotion(FLOAT32, is_widened=True)", "promotion"),
        ("a single value's bound is wide", " and operation.name not in BOUNDS", ""),
        ("any operation narrows", "and is_product and plain", "and plain"),
        ("a product narrows narrow operands", "is_product and plain:", "is_product:"),
        ("a mask brings float64 in", " if scope is None else set()", ""),
        ("two formats give the first", "all(holds(a, b)", "any(holds(a, b)"),
    ),
    "_numerics/dispatch/dispatcher.py": (
        "variables/test_masters.py variables/test_reading.py",
        ("a narrow out= selects the master", "not any(x.type in NARROW for x in asked)", "True"),
        ("a traced value's master is rounded", "if has_origin and _is_", "if False and _is_"),
        ("a float64 master is narrowed", " or FLOAT64 in dtypes", ""),
        ("an origin follows a plain operand", "x.copy() if issubclass(", "x if issubclass("),
        ("a view misses an in-place write", " or not target.is_alone()", ""),
    ),
    "_variables/selections.py": (
        "variables/test_common_mistakes.py",
        (
            "a write to a row is lost",
            "result._rebinds = False, True",
            "result._rebinds = True, True",
        ),
        ("ufunc.at on a row is lost", "require_writeable(inputs[0])", "pass"),
        ("+= on a row that is kept is lost", "require_assigned_back()", "pass"),
    ),
    "_variables/views.py": (
        "variables/test_reading.py variables/test_masters.py",
        ("a write to a reshaped view is lost", "value.flags.writeable = False", "pass"),
        ("a view ignores the master", "_source._materialize(unrounded)", "_source._materialize()"),
        ("a view ignores Fortran order", "self.T.reshape(found[::-1]).T", "self.reshape(found)"),
    ),
    "_numerics/dispatch/value.py": (
        "values/test_numbers.py",
        ("asarray wraps to integers", 'wanted.kind in "iu"', 'wanted.kind == "u"'),
    ),
}
