"""Faults in optimizers, their state, loss scaling and schedules, for mutants.py."""

FAULTS = {
    "train/_updating.py": (
        "train/test_steps.py",
        ("state may overflow", "map(is_finite, state)", "()"),
        ("a mask's infinity skips the step", " | ~np.isfinite(old)", ""),
        ("a constraint may give NaN", "not _stays_finite(old, variable.read_value())", "False"),
    ),
    "train/_loss_scale.py": (
        "train/test_steps.py train/test_optimizers.py",
        ("skips need not be in a row", 'state["skipped_at_floor"].assign(0)', "pass"),
        ("the scale goes below its floor", "max(scales[-1] / 2, floor)", "scales[-1] / 2"),
        ("101 skips raise", ">= _PATIENCE", "> _PATIENCE"),
    ),
    "train/_base_optimizer.py": (
        "train/test_steps.py",
        ("minimize forgets the scale it found", "_record(None, scale)", "_record(None, None)"),
        ("minimize does not repeat", "[: 1 if is_lost else None]", "[:1]"),
        ("each repeat counts as a skip", "elif scale == last:", "else:"),
    ),
    "train/_optimizer.py": (
        "train/test_own_optimizers.py train/test_resuming.py",
        ("a hook may write to the gradient", "np.array(g), ", "g, "),
        ("a hook may write to the slots", "np.array(x) for name", "x for name"),
        ("a hook's step may broadcast", " or np.shape(x) != w.shape", ""),
        ("a hook gets a few rows", " or not is_ours", ""),
        ("a hook's slots are not copied", "np.array(x, w.dtype)", "np.asarray(x, w.dtype)"),
        ("state has no loss scale", ', "loss_scale": self._scaling._progress()', ""),
        ("state fits any optimizer", "{type(self).__name__: own", '{"optimizer": own'),
        ("state has no learning rate", ', "learning_rate": self._rate_variable', ""),
        (
            "a schedule is a step ahead",
            "self._rate(self.iterations)",
            "self._rate(self.iterations + 1)",
        ),
    ),
    "train/_gradients.py": (
        "train/test_steps.py",
        (
            "gradients go by order",
            "[(found[path], variable) for path, variable in named.items()]",
            "[*zip(found.values(), named.values())]",
        ),
        ("a gradient needs no variable", "not (g is None or k in named)", "False"),
    ),
    "train/schedules.py": (
        "train/test_schedules.py",
        ("the cosine ignores its warm-up", "(step - self.warmup_steps)", "step"),
        ("a restart comes early", "period -= step < self._start(period)", "pass"),
        ("a boundary has the next rate", "bisect_left", "bisect_right"),
        (
            "a cycle ends a step early",
            "max(math.ceil(step / self.decay_steps), 1)",
            "step // self.decay_steps + 1",
        ),
        (
            "m_mul shrinks the floor",
            "self.m_mul**period * _cosine(progress) + self.alpha",
            "self.m_mul**period * _cosine(progress) + self.alpha * self.m_mul**period",
        ),
    ),
}
