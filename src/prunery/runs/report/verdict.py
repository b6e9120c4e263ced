"""What a run's figures mean: ship, measure first, do not ship, or no model at all."""

from collections.abc import Iterator

from prunery.runs.folder import RunFolder
from prunery.runs.report.baseline import baseline_findings, missed_accuracy
from prunery.runs.report.budgets import budget_failures, budget_findings
from prunery.runs.report.doubts import doubts
from prunery.runs.report.findings import SERVE, Call, Finding, Step, learn_more, lose_less
from prunery.runs.report.gains import beaten_by_int8, gain_findings, int8_reasons, training_findings
from prunery.runs.report.losses import (
    absent_classes,
    agreement_findings,
    loss_findings,
    missed_classes,
)
from prunery.runs.report.on_board import FLASH_IT, board_findings
from prunery.runs.report.summary import quantization_reasons
from prunery.runs.report.sureness import sureness_findings
from prunery.runs.result import Result, Verdict
from prunery_runtime.errors import RunFailedError, name_some

_OPENINGS = {
    Call.SHIP: ("good", "Ship"),
    Call.SHIP_WITH_CARE: ("caution", "Ship"),
    Call.MEASURE: ("caution", "Measure first"),
    Call.STOP: ("bad", "Do not ship"),
}
# In points: validation this far above a test at chance puts the test images in doubt.
_FAR_BETTER = 30.0


def verdict(result: Result) -> Verdict:
    """A `level` (good, caution or bad), a `headline`, and the `reasons` for it."""
    first = deciding(result)
    level, opening = _OPENINGS[first.call or Call.SHIP]
    findings = first, *_findings(result), *sureness_findings(result)
    reasons = dict.fromkeys(each.reason for each in findings)
    return {"level": level, "headline": f"{opening}: {first.headline}", "reasons": list(reasons)}


def deciding(result: Result) -> Finding:
    """The gravest finding; of several as grave, the first."""
    found = max(_findings(result), key=lambda finding: finding.call or 0)
    return found._replace(step=FLASH_IT) if found.step is SERVE and result.limits.target else found


def _findings(result: Result) -> Iterator[Finding]:
    yield from failures(result)
    yield from _soundness(result)
    yield from doubts(result)
    if result.found_nothing:
        yield from budget_findings(result)
        return
    yield from board_findings(result)
    if result.fit:
        for findings in baseline_findings, absent_classes, missed_classes, budget_findings:
            yield from findings(result)
        return
    # This machine's times say nothing of a board's.
    runs_here = not result.limits.target
    yield from beaten_by_int8(result) if runs_here else ()
    for findings in [agreement_findings] if result.unlabelled else [loss_findings, absent_classes]:
        yield from findings(result)
    yield from missed_classes(result)
    yield from budget_findings(result)
    if filters := result.filters:
        yield Finding(
            f"Asked to keep {filters['asked']:.0%} of the filters; with rounded widths "
            f"{filters['achieved']:.1%} are kept."
        )
    if result.quantization:
        yield from map(Finding, quantization_reasons(result.quantization, result.unlabelled))
    yield from training_findings(result) if result.command == "prune" else ()
    if runs_here:
        yield from gain_findings(result)
        yield from map(Finding, int8_reasons(result))


def _soundness(result: Result) -> Iterator[Finding]:
    if result.at_chance and result.val_accuracy > result.test_accuracy + _FAR_BETTER:
        step = Step("Check that the test images are like the others, and rightly labelled.")
        headline = "on the test images the model is no better than chance."
        yield _collapse(result)._replace(headline=headline, step=step)
    elif result.at_chance or result.collapsed:
        yield _collapse(result)
    if result.ignores_input:
        empty = name_some(layer["name"] for layer in result.layers if not layer["nonzero"])
        yield Finding(
            f"No path is left from the image to the answer. Empty layers: {empty or 'none'}."
        )
    if not _dense_was_sound(result):
        yield Finding(
            "The dense model was at chance in validation, so it is no fair yardstick.",
            Call.MEASURE,
            "what pruning cost is unknown, since the dense model had learned nothing.",
            learn_more(result),
        )


def failures(result: Result) -> Iterator[Finding]:
    if result.collapsed and not (result.experiment and _dense_was_sound(result)):
        yield _collapse(result)
    yield from budget_failures(result)
    yield from missed_accuracy(result)


def require_success(folder: RunFolder, result: Result) -> None:
    """By the figures, so that a finished run fails as often as it is asked for."""
    if not (failure := next(failures(result), None)):
        return
    left = f"It keeps its checkpoints and {folder.report}, but has no model.prunery."
    if folder.model.exists():
        left = f"Do not use {folder.model}, which an earlier prunery left."
    raise RunFailedError(f"The run failed: {failure.headline} {failure.reason} {left}")


def _dense_was_sound(result: Result) -> bool:
    return not result.dense_start or result.dense_start["verified"]


def _collapse(result: Result) -> Finding:
    reason = f"Its {result.metric} is {result.val_accuracy:.1f}% in validation"
    if result.dense_val_accuracy is not None:
        before = "baseline" if result.fit else "dense model"
        reason += f", against the {before}'s {result.dense_val_accuracy:.1f}%"
    headline = "the model is no better than chance."
    if not (result.at_chance or result.ignores_input):
        headline = "the model has collapsed."
    step = lose_less(result) if _dense_was_sound(result) else learn_more(result)
    return Finding(f"{reason}.", Call.STOP, headline, step)
