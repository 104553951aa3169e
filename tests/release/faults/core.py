"""Faults in scopes, variables and casts, for mutants.py."""

FAULTS = {
    "_variables/scope.py": (
        "variables/test_scope.py",
        ("leaving keeps the scope", "close = exits.__next__", "close = int"),
        ("leaving pops any frame", "if frame.owner is owner:", "if True:"),
        ("scopes do not nest", "self._owner, SCOPE.get()", "self._owner, SCOPE.get().outer"),
        ("leaving swallows errors", "dropped, owner))", "dropped, owner))\n    return True"),
        ("integers cast", "return None, False", "return dtype and as_dtype(dtype), False"),
        ("any scope is narrow", "as_dtype(dtype).type in NARROW", "True"),
    ),
    "_variables/lending.py": (
        "variables/test_full_precision.py",
        ("full_precision undoes other writes", "[changed] = copy[changed]", "[...] = copy"),
        ("full_precision keeps arguments", "= _widened(array), plain", "= array, plain"),
        ("an argument is copied twice", "if key not in self._copies:", "if True:"),
        ("a copied dict keeps its changes", "copy in others:", "copy in ():"),
        ("a resumed copy is stale", "copy[...] = _widened(original)", "pass"),
    ),
    "_variables/full_precision.py": (
        "variables/test_full_precision.py",
        ("full_precision loses writes", ", finish, lender)", ", finish)"),
        ("full_precision always casts back", " if cast_back else None", ""),
        (
            "full_precision keeps the scope",
            "Invocation(CASTING_OFF._frame(),",
            "Invocation(CASTING_OFF._frame().outer,",
        ),
        (
            "full_precision drops its option",
            "(full_precision, cast_back=cast_back)",
            "(full_precision)",
        ),
    ),
    "_variables/decorating.py": (
        "variables/test_scope.py variables/test_full_precision.py",
        ("a generator's scope leaks", "SCOPE.set(callers)", "pass"),
        ("a generator forgets its scopes", "self.frame = SCOPE.get()", "pass"),
        (
            "yielded values are not cast back",
            "self._steps(body, self.finish)",
            "self._steps(body, _unchanged)",
        ),
        (
            "a coroutine's result is not cast back",
            "self.finish(await self.wait(body))",
            "await self.wait(body)",
        ),
    ),
    "_variables/wrapper.py": (
        "variables/test_objects.py variables/test_reading.py "
        "variables/test_writing.py variables/test_factory.py",
        ("reads ignore the scope", ".read(scope.dtype)", ".read(None)"),
        ("rows ignore the scope", "return SCOPE.get().dtype", "return None"),
        ("wrappers stack", '["_variable"] = unwrap(variable)', '["_variable"] = variable'),
        ("integers are wrapped", "if not is_floating(variable.dtype):", "if False:"),
        (
            "writes return the inner variable",
            "self if result is self._variable else result",
            "result",
        ),
        ("a copy shares its master", "copy.copy(self._variable)", "self._variable"),
        (
            "attributes are set on the wrapper",
            "setattr(variable, name, value)",
            "vars(self)[name] = value",
        ),
        ("protocols are borrowed", ' or (name.startswith("__") and name.endswith("__"))', ""),
        ("a subclass's assign_sub is bypassed", "assign_add assign_sub __", "assign_add __"),
    ),
    "_numerics/dispatch/value.py": (
        "variables/test_reading.py",
        ("reflected operands swap", "ufunc(other, self) if reflected else ", ""),
        ("<= is <", "_operator(np.less_equal,", "_operator(np.less,"),
    ),
    "_numerics/dispatch/operation.py": (
        "variables/test_reading.py variables/test_writing.py",
        ("ufunc.at is let through", ' or self.method == "at" or ', " or "),
    ),
    "_numerics/dispatch/dispatcher.py": (
        "variables/test_reading.py variables/test_masters.py values/test_disguise.py",
        ("zeros_like is narrow", "(Kind.LIKE, Kind.SHAPE)", "(Kind.SHAPE,)"),
        ("comparisons use the cast", "= _stores_or_compares(operation)", "= False"),
        ("a write keeps the origin", "origins.note_write(target)", "pass"),
        ("libraries compute narrow", "not traced and disguise.is_called_by_library()", "False"),
    ),
    "_variables/storage.py": (
        "variables/test_cache.py variables/test_reading.py "
        "variables/test_writing.py variables/test_interrupts.py",
        (
            "casts go stale",
            '(self, "casts", ()),',
            "",
        ),
        (
            "the cache ignores the dtype",
            "if casts and casts[0].dtype is dtype:",
            "if casts and dtype:",
        ),
        ("three casts are kept", "is not found)[:1]", "is not found)[:2]"),
        (
            "a snapshot changes",
            "is_lent = self._lent is not None and self._lent() is not None",
            "is_lent = False",
        ),
        ("a row is a view", "picked.copy() if is_slice else picked", "picked"),
        ("a cached overflow is silent", "if cast.overflowed:", "if False:"),
        ("writes take no lock", "held.extend(filter(RLock.acquire, locks))", "pass"),
    ),
    "_variables/factory.py": (
        "variables/test_factory.py variables/test_objects.py",
        (
            "a class for each wrapper",
            "return _WRAPPER_CLASSES[wrapped_class]",
            "return _WRAPPER_CLASSES.pop(wrapped_class)",
        ),
        (
            "the wrapped class is lost",
            "_blank_wrapper(type(variable))",
            "_blank_wrapper(DistributedVariable)",
        ),
        (
            "a pickle loses the class",
            "(type(self._variable),), vars",
            "(DistributedVariable,), vars",
        ),
        ("a deep copy is shallow", "copy.deepcopy(vars(self), memo)", "vars(self)"),
        ("a subclass's code sees casts", "_hiding_members(wrapped_class) | {", "{"),
        ("a wrapper is wrapped again", "    variable = unwrap(variable)\n", ""),
        ("tied weights come apart", "weights[i] = variable", "weights[i] = copy.copy(variable)"),
        ("masters keep the array's dtype", "Variable(first, dtype=dtype,", "Variable(first,"),
    ),
    "_numerics/dispatch/casting.py": (
        "values/test_cast.py",
        ("saturate is ignored", "convert(array, target, saturate)", "convert(array, target)"),
        ("stochastic saturate is ignored", "target, saturate, key)", "target, False, key)"),
        ("overflow is silent", 'result, overflowed, "cast")', 'result, False, "cast")'),
        ("the generator is ignored", "default_rng(rng)", "default_rng()"),
        ("arrays share their draws", "int(rng.integers(2**64, dtype=np.uint64))", "0"),
        ("Python floats pass through", " or isinstance(leaf, float))", ")"),
    ),
    "_numerics/kernels/reference.py": (
        "values/test_cast.py test_kernels.py",
        (
            "the reference saturates infinity",
            "np.where(np.isfinite(values), np.clip",
            "np.where(True, np.clip",
        ),
        ("the reference takes NaN for overflow", "(could_stay & ~finite)", "(~finite)"),
    ),
    "_numerics/csrc/core/format.h": (
        "values/test_cast.py",
        ("ties go down", " - 1 + (rebiased >> dropped & 1))", " - 1)"),
        (
            "the largest value overflows",
            "(int32_t)code > (int32_t)e.max_code",
            "(int32_t)code >= (int32_t)e.max_code",
        ),
        ("float64 is rounded twice", "float_of(toward_zero | (back != value))", "nearest"),
    ),
}
