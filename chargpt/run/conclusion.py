"""Ending a run: scoring the whole validation split, and settling which checkpoint is best."""

from chargpt.inference.scoring import bits
from chargpt.monitor.metrics import Record
from chargpt.monitor.progress import Display
from chargpt.run.auto import rule
from chargpt.run.recorder import Recorder
from chargpt.run.state import RunState
from chargpt.run.validation import Validator
from chargpt.settings import Settings


def settle_best(
    recorder: Recorder,
    validator: Validator,
    state: RunState,
    display: Display,
    settings: Settings,
) -> None:
    """Everything is saved by now, so this can be interrupted, and done again on resuming."""
    model = validator.model
    last_loss = validator.whole_loss(display) if validator.on_subset else state.val_loss
    assert last_loss is not None
    results: Record = {"val_loss": last_loss, "val_scope": "whole"}
    if not recorder.records:  # the log was lost
        recorder.log({"step": state.step, "elapsed": state.elapsed} | results)
    if validator.on_subset:
        results["subset_val_loss"] = state.val_loss

    best, best_loss = recorder.snapshot(state, settings), last_loss
    last_is_best = not state.stale_evaluations and state.best_step == state.step
    # The state knows nothing of a best that was scored at an interruption.
    if not (last_is_best and recorder.best_step() == state.step) and (
        earlier := recorder.load_best()
    ):
        # A subset can mislead, so both are scored on the whole.
        best.model = {name: weight.clone() for name, weight in best.model.items()}
        model.load_state_dict(earlier.model)
        if (earlier_loss := validator.whole_loss(display)) < last_loss:
            best, best_loss = earlier, earlier_loss
        model.load_state_dict(best.model)
        now = recorder.snapshot(state, settings)  # as scored: the code may have changed since
        best.witness, best.state["code"] = now.witness, now.state["code"]

    best.state["val_loss"] = best_loss
    results |= {"best_val_loss": best_loss, "best_step": best.state["step"]}
    results["passes"] = state.step / validator.task.steps_per_pass
    if state.most_steps:  # the state's may be a --max-iters, and this is the rule's own
        task = validator.task
        long_items = rule.text_of(task).long_items
        results["most_steps"] = rule.most_steps(task.settings, task.steps_per_pass, long_items)
    if validator.task.vocabulary:
        results["best_bits_per_char"] = bits(best_loss) / validator.task.characters_per_token
    recorder.save_results(best, results | validator.cheating() | validator.final_metrics())
