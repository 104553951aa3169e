"""Faults in what an audit reports and in what it leaves behind, for mutants.py."""

FAULTS = {
    "_audit/watching.py": (
        "audit/test_audit_range.py",
        ("a product that was asked wide is reported", " and not is_asked", ""),
        ("out= does not ask for a width", ' or "out" in operation.kwargs', ""),
        ("any wide operation is reported", "if is_product and not", "if not"),
    ),
    "_audit/outputs.py": (
        "audit/test_audit_rounding.py",
        ("the worst row does not count", "self.row or 0.0", "0.0"),
        ("integers never differ", "measures.share_that_differs(a, b)", "0.0"),
        ("only the best array's rows count", "max(rows)", "min(rows)"),
    ),
    "_audit/advice.py": (
        "audit/test_audit_advice.py",
        ("advice that does not help is given", "if not helps:", "if False:"),
        (
            "advice gives the whole error alone",
            "else error.worst, losses",
            "else error.whole, losses",
        ),
    ),
    "_audit/blame.py": (
        "audit/test_audit_rounding.py",
        ("the first suspect is blamed untried", "ranked and is_mended_by(0)", "ranked"),
    ),
    "_audit/replacements.py": (
        "audit/test_audit_replacements.py audit/test_audit_state.py",
        ("a wide replacement loses a master", " and _key(old) in held", ""),
        ("a replaced attribute stays replaced", "place.put(place.value)", "pass"),
        ("a list is not put back", "container.clear()", "continue"),
        ("a dict's order is not put back", "[: len(contents)] != contents", " is None"),
    ),
    "_audit/program.py": (
        "audit/test_audit_state.py",
        ("an audit keeps writes", "writes_undone(),", ""),
        ("an audit writes to its arguments", "x.copy() if", "x if"),
    ),
    "_audit/randomness.py": (
        "audit/test_audit_state.py",
        ("an audit uses up global draws", "[random, np.random, ", "[random, "),
    ),
}
