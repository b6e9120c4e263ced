"""Finding the runs in some folders, and reading what a comparison shows of each."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from prunery.runs.folder import RunFolder, damaged, read_versioned, runs_under
from prunery.runs.record import Record
from prunery.runs.report.accuracy import score_interval
from prunery.runs.report.doubts import doubts
from prunery.runs.report.noise import is_unsteady
from prunery.runs.report.verdict import failures
from prunery.runs.result import Result
from prunery_runtime.errors import PruneryError
from prunery_runtime.paths import is_onnx


class TestImages(NamedTuple):
    """What a run records of the images that it was scored on."""

    # By class, whatever the classes are called. Without labels, only the total.
    counts: tuple[int, ...]
    # Digests: of the list in split.json, and of the whole dataset as the run read it.
    listed: str | None
    dataset: str | None


@dataclass(frozen=True)
class ComparedRun:
    name: str
    result: Result
    model: str
    interval: tuple[float, float]
    ms: float
    processor: str
    test: TestImages
    # Without labels, the dense model whose answers stood in for them.
    teacher: str | None
    failure: str | None
    caveats: list[str]


def find_runs(folders: Sequence[Path]) -> tuple[list[ComparedRun], dict[str, str]]:
    """Each finished run once, in the order given; and each folder left out, with the reason."""
    found: dict[Path, RunFolder] = {}
    runs, left_out = [], {}
    for root in folders:
        if not root.is_dir():
            raise PruneryError(f"There is no folder {root}.")
        inside = [RunFolder(root)] if RunFolder(root).holds_run else runs_under(root)
        if not inside:
            left_out[str(root)] = f"There are no runs in {root}."
        for folder in inside:
            found.setdefault(folder.path.resolve(), folder)
    for folder in found.values():
        try:
            runs.append(_read(folder))
        except (PruneryError, OSError) as error:
            left_out[str(folder.path)] = str(error)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            left_out[str(folder.path)] = str(damaged(folder.result, "Put it back from a copy."))
    return runs, left_out


def is_fit_run(folder: RunFolder) -> bool:
    """Finished or not, and even if it has lost one of the two files that say so."""
    for path in folder.identity, folder.result:
        with suppress(PruneryError, OSError):
            if read_versioned(path, cure="").get("command") == "fit":
                return True
    return False


def _read(folder: RunFolder) -> ComparedRun:
    result = folder.read_result()
    images, ms = result.test_images, result.latency_ms["engine"]
    sizes_are_sound = all(0 < each < math.inf for each in (images, ms, result.file_bytes))
    if not (sizes_are_sound and 0 <= result.test_accuracy <= 100):
        raise ValueError
    # Earlier releases recorded no failure, and delivered a model all the same.
    failure = result.failure or next((each.headline for each in failures(result)), None)
    counts = [images] if result.unlabelled else [row["images"] for row in result.by_class]
    return ComparedRun(
        name=str(folder.path),
        result=result,
        model=_model_words(result),
        interval=score_interval(result.test_accuracy, images),
        ms=ms,
        processor=f"{result.processor}, {result.isa}",
        test=TestImages(
            tuple(sorted(filter(None, counts))),
            _test_list_digest(folder, images),
            _dataset_digest(folder),
        ),
        teacher=result.dense_start["digest"] if result.unlabelled and result.dense_start else None,
        failure=failure,
        caveats=list(dict.fromkeys(_caveats(result))),
    )


def _model_words(result: Result) -> str:
    _, height, width = result.input_shape
    words = [
        Path(result.arch).name if is_onnx(result.arch) else result.arch,
        f"{height} px" if height == width else f"{height}x{width} px",
        result.recipe if result.command == "prune" else result.command,
        result.recipe if result.command == "train" else None,
        f"for {result.goal['name']}" if result.goal else None,
        f"{100 * result.sparsity:.4g}% sparse" if result.sparsity >= 0.01 else None,
        result.quantization["number"] if result.quantization else None,
    ]
    return ", ".join(filter(None, words))


def _test_list_digest(folder: RunFolder, images: int) -> str | None:
    """Of the images' hashes alone, so that a renamed file is the same image."""
    with suppress(PruneryError, OSError, AttributeError, TypeError):
        entries = read_versioned(folder.split, "test", cure="")["test"]
        # A longer list also has the test images of the runs that this one started from.
        if 0 < len(entries) <= images:
            hashes = sorted({entry.partition(" ")[0] for entry in entries})
            return hashlib.sha256(ascii(hashes).encode()).hexdigest()
    return None


def _dataset_digest(folder: RunFolder) -> str | None:
    with suppress(PruneryError, OSError):
        return Record.read(folder).digests.get("dataset")
    return None


def _caveats(result: Result) -> Iterator[str]:
    yield from (doubt.headline for doubt in doubts(result) if doubt.call)
    if result.start_may_know_test:
        yield "the model that was given may have been trained on the test images."
    if is_unsteady(result.speedup_intervals):
        yield "the times varied widely, so run `prunery bench` when the machine is quiet."
