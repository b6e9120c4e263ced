"""Runs side by side: their table, and which of their figures cannot be compared."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from prunery.runs.report.compared_runs import ComparedRun
from prunery.runs.report.summary import estimate_text, ms_text, size_text
from prunery.runs.result import published
from prunery_runtime.errors import name_some

METHOD = (
    "Scores are on each run's test images, with 95% intervals. Times are for one image on one "
    "thread in the engine, as each run measured them."
)


class Comparison:
    """Runs are numbered from 1. So are test sets (T1) and processors (P1)."""

    def __init__(self, runs: Sequence[ComparedRun], left_out: dict[str, str]) -> None:
        self.runs, self.left_out = dict(enumerate(runs, 1)), left_out
        self.metrics = sorted({run.result.metric for run in runs})
        self.test_sets = _named("T", [_test_set(run, runs) for run in runs])
        self.processors = _named("P", [run.processor for run in runs])

    def test_set_of(self, number: int) -> str:
        return next(name for name, numbers in self.test_sets.items() if number in numbers)

    def processor_of(self, number: int) -> str:
        return next(name for name, numbers in self.processors.items() if number in numbers)

    def table(self) -> tuple[list[str], list[tuple[str, ...]]]:
        """Agreement has its own column. Test sets and processors are marked if they differ."""
        runs = self.runs.items()
        columns = {
            "Run": [f"{n}. {run.name}{' (failed)' if run.failure else ''}" for n, run in runs],
            "Model": [run.model for _, run in runs],
        }
        for metric in self.metrics:
            columns[f"{metric.capitalize()}, %"] = [self._score_text(n, metric) for n, _ in runs]
        columns["Time"] = [
            ms_text(run.ms) + f" [{self.processor_of(n)}]" * (len(self.processors) > 1)
            for n, run in runs
        ]
        columns["File"] = [size_text(run.result.file_bytes) for _, run in runs]
        return list(columns), list(zip(*columns.values(), strict=True))

    def _score_text(self, number: int, metric: str) -> str:
        run = self.runs[number]
        if run.result.metric != metric:
            return "-"
        mark = f" [{self.test_set_of(number)}]" * (len(self.test_sets) > 1)
        return "{:.1f} ({:.1f}-{:.1f})".format(run.result.test_accuracy, *run.interval) + mark

    def warnings(self) -> list[str]:
        """Why the figures do not all mean the same."""
        found = [text for metric in self.metrics for text in self._other_tests(metric)]
        if unlabelled := [n for n, run in self.runs.items() if run.result.unlabelled]:
            found.append(
                f"Agreement is not accuracy: {_runs(unlabelled)} had no labels, so the score is "
                "the share of images that get the dense model's answer."
            )
        if len(self.processors) > 1:
            each = " ".join(
                f"{name} is {self.runs[numbers[0]].processor} ({_runs(numbers)})."
                for name, numbers in self.processors.items()
            )
            found.append(
                f"Times are not comparable: the processors differ. {each} "
                "`prunery bench RUN` times a run on this one."
            )
        return found

    def _other_tests(self, metric: str) -> Iterator[str]:
        # A run that lists its images, if the set has one, speaks for it.
        sets = {
            name: max((self.runs[n] for n in numbers), key=lambda run: bool(run.test.listed))
            for name, numbers in self.test_sets.items()
            if self.runs[numbers[0]].result.metric == metric
        }
        pairs = list(combinations(sets, 2))
        if not pairs:
            return
        unsure = [(a, b) for a, b in pairs if not _surely_differ(sets[a], sets[b])]
        what = "test images or dense models" if metric == "agreement" else "test images"
        text = f"is not comparable: the runs had different {what}."
        if unsure == pairs:
            text = "may not be comparable: the runs may have had different test images."
        for name, run in sets.items():
            text += f" {name} is {_test_words(run)} ({_runs(self.test_sets[name])})."
        if unsure:
            text += (
                f" Nothing shows whether these are the same: {name_some(map(' and '.join, unsure))}"
                ". Without a list in split.json, only an equal digest of the dataset does, and "
                "that changes with the image size too."
            )
        yield f"{metric.capitalize()} {text}"

    def notes(self) -> list[str]:
        """What the runs share, and what is amiss with any of them."""
        first, found = self.runs[1], []
        if len(self.test_sets) == 1:
            found.append(f"Every run was tested on the same {_test_words(first)}.")
        if len(self.processors) == 1:
            found.append(f"Every run was timed on {first.processor}.")
        for number, result in ((n, run.result) for n, run in self.runs.items()):
            if (board := result.limits.target) and result.board_ms:
                found.append(
                    f"Run {number} is for {board.label}, where it should take "
                    f"{estimate_text(result.board_ms)}. The table's time is not that board's."
                )
        amiss: dict[tuple[str, str], list[int]] = defaultdict(list)
        for number, run in self.runs.items():
            if run.failure:
                amiss["Failed", run.failure].append(number)
            for caveat in run.caveats:
                amiss["In doubt", caveat].append(number)
        found += [f"{kind} ({_runs(numbers)}): {why}" for (kind, why), numbers in amiss.items()]
        return found + [f"Left out: {reason}" for reason in self.left_out.values()]

    def as_dict(self) -> dict[str, Any]:
        return {
            "runs": [self._record(number, run) for number, run in self.runs.items()],
            "same_test_set": len(self.test_sets) == 1,
            "same_processor": len(self.processors) == 1,
            "warnings": self.warnings(),
            "left_out": [{"run": name, "reason": why} for name, why in self.left_out.items()],
        }

    def _record(self, number: int, run: ComparedRun) -> dict[str, Any]:
        copied = """command recipe arch dataset seed input_shape sparsity file_bytes processor isa
        test_images test_accuracy""".split()
        return published(
            {"run": run.name}
            | {name: getattr(run.result, name) for name in copied}
            | {
                "interval": run.interval,
                "unlabelled": bool(run.result.unlabelled),
                "test_set": self.test_set_of(number),
                "latency_ms": {"engine": run.ms},
                "failure": run.failure,
                "caveats": run.caveats,
            }
        )


def _named(letter: str, keys: Iterable[Hashable]) -> dict[str, list[int]]:
    """The numbers of the runs that share each key."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, key in enumerate(keys, 1):
        groups[key].append(number)
    return {f"{letter}{n}": numbers for n, numbers in enumerate(groups.values(), 1)}


def _test_set(run: ComparedRun, runs: Sequence[ComparedRun]) -> Hashable:
    """Equal for runs whose scores can be compared."""
    counts, listed, dataset = run.test
    if dataset and not listed:
        # The digest reads no test image, so runs that share it may still list different ones.
        lists = {each.test.listed for each in runs if each.test.dataset == dataset} - {None}
        listed = lists.pop() if len(lists) == 1 else None
    return run.result.metric, run.teacher, counts, listed or dataset or run.name


def _surely_differ(one: ComparedRun, other: ComparedRun) -> bool:
    """Of two runs with different test sets."""
    both_listed = bool(one.test.listed and other.test.listed)
    return both_listed or (one.teacher, one.test.counts) != (other.teacher, other.test.counts)


def _test_words(run: ComparedRun) -> str:
    return f"{run.result.test_images:,} images of {Path(run.result.dataset).name}"


def _runs(numbers: Sequence[int]) -> str:
    return f"run{'s' * (len(numbers) > 1)} {name_some(numbers, 12)}"
