"""Faults in models' steps, callbacks and layers, for mutants.py."""

FAULTS = {
    "train/_model.py": (
        "train/test_model.py",
        ("only all float16 layers get a scale", "narrow = any(", "narrow = all("),
    ),
    "train/_targets.py": (
        "train/test_runs.py",
        ("predictions are rounded", "(wide := _unrounded(y_pred))", "(wide := None)"),
    ),
    "train/_steps.py": (
        "train/test_own_steps.py train/test_runs.py",
        ("a step's own metrics are not reset", "metric.reset_state()", "pass"),
        ("an empty share's logs count", "np.where(rows, x, 0)", "np.asarray(x)"),
        ("compute_loss gives a replica's share", "loss = loss + others", "pass"),
        ("compiled logs hide a step's own", "{}) | self._returned", "{}) or self._returned"),
        ("a skipped step keeps its statistics", "self.forward_writes.undo()", "pass"),
    ),
    "train/callbacks/_csv.py": (
        "train/test_callbacks.py train/test_edited_logs.py",
        ("a log's text may be a formula", "_as_text(str(value))", "str(value)"),
        ("a resumed log repeats an epoch", "epoch < self._first", "epoch <= self._first"),
        ("a log joins two rows", 'file.write(b"\\r\\n")', "pass"),
        ("a log that is appended to loses rows", "if self.append or epoch", "if epoch"),
        ("a new column has no heading", " or (new and not is_first)", ""),
    ),
    "train/callbacks/_rates.py": (
        "train/test_callbacks.py",
        (
            "a scheduler is an epoch ahead",
            "(epoch, optimizer.learning_rate)",
            "(epoch + 1, optimizer.learning_rate)",
        ),
        ("a scheduler of the epoch alone is ahead", "else (epoch,)", "else (epoch + 1,)"),
        ("a scheduler's rate is not logged", "self._log_rate(logs)\n\n", "pass\n\n"),
        ("a plateau goes below min_lr", "self.factor, self.min_lr", "self.factor, 0"),
        ("a plateau has no cooldown", "rate, 0, self.cooldown", "rate, 0, 0"),
    ),
    "train/callbacks/_monitor.py": (
        "train/test_callbacks.py",
        ("a new fit resumes a plateau", "run.initial_epoch > 0", "True"),
        ("two plateaus share their state", "{alike.index(self)}.", "0."),
    ),
    "layers/_bidirectional.py": (
        "layers/test_bidirectional.py",
        ("the backward output is not turned", "outputs[1][:, ::-1]", "outputs[1]"),
        ("both directions share dropout", " ^ _BACKWARD_BITS", ""),
        (
            "the directions' states swap",
            "states[:first], states[first:]",
            "states[first:], states[:first]",
        ),
        ("the directions never train", "training=training", "training=False"),
        ("masked outputs are not zero", "y, 0)", "y, y)"),
    ),
    "layers/_scaling.py": (
        "layers/test_scaling.py",
        ("batches' means add no variance", " + step**2 * self.count * share", ""),
        (
            "adapt takes the sample variance",
            "self.squares / self.count",
            "self.squares / max(self.count - 1, 1)",
        ),
        ("inverting has the forward slope", "deviation, deviation,", "deviation, 1 / deviation,"),
        ("adapt takes NaN", "not np.isfinite(moments.squares).all()", "False"),
        ("a constant feature is always zero", " & (x.astype(FLOAT32) == mean.astype(FLOAT32))", ""),
    ),
    "train/_output.py": (
        "train/test_strategies.py",
        ("each replica takes its own mean", "if loss_is_single else count", "if True else count"),
        ("each replica adds a whole single loss", "output.weight / parts", "output.weight"),
    ),
}
