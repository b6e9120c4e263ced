"""predict."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from prunery.cli.model_argument import model_file
from prunery.cli.output import print_json, print_lines, rule
from prunery.cli.record_files import Record, RecordFiles
from prunery.commands.predict import Photo, classify, find_photos
from prunery.terminal import printable, progress, say
from prunery_runtime.engine.engine import Engine
from prunery_runtime.errors import PruneryError

_GUESS = ("label", "probability", "index")


def predict_command(arguments: Namespace) -> int:
    """The status is 1 if some photos could not be read, and 2 if none could."""
    files, records = RecordFiles(arguments, _flat), list[Record]()
    unreadable = not_sure = 0
    with model_file(arguments, arguments.model) as model:
        engine = Engine(model, arguments.threads)
        photos = find_photos(arguments.images)
        top = min(arguments.top or 1, len(engine.classes))
        table = _Table((photo.name for photo in photos), engine.classes)
        others = [f"{key}_{rank}" for rank in range(2, top + 1) for key in _GUESS[:2]]
        files.begin(["image", "label", "probability", "sure", *others, "error"])
        with progress() as bar:
            task = bar.add_task("Classifying", total=len(photos))
            for batch in classify(engine, photos, top):
                for fault in (photo.fault for photo in batch if photo.fault):
                    if len(photos) == 1:
                        raise PruneryError(fault)
                    say(f"Error: {fault}")
                    unreadable += 1
                not_sure += sum(not photo.answers[0].sure for photo in batch if photo.answers)
                new = [_record(photo, arguments.top is not None) for photo in batch]
                files.add(new)
                if arguments.json:
                    records += new
                elif not files.are_asked_for:
                    table.add(batch)
                bar.advance(task, len(batch))
    if unreadable == len(photos):
        raise PruneryError(f"None of the {len(photos):,} photos could be read.")
    if arguments.json:
        print_json(records)
    if unreadable or (len(photos) > 1 and not arguments.json):
        sure = len(photos) - unreadable - not_sure
        failed = f", {unreadable:,} could not be read" if unreadable else ""
        say(f"{len(photos):,} photos: {sure:,} sure, {not_sure:,} not sure{failed}.")
    files.finish()
    return 1 if unreadable else 0


def _record(photo: Photo, with_top: bool) -> Record:
    """An unreadable photo keeps its place, so that records line up with the photos given."""
    guesses = [{key: getattr(answer, key) for key in _GUESS} for answer in photo.answers]
    return {
        "image": photo.name,
        **(guesses[0] if guesses else dict.fromkeys(_GUESS)),
        "sure": photo.answers[0].sure if guesses else None,
        **({"top": guesses} if with_top else {}),
        **({"error": photo.fault} if photo.fault else {}),
    }


def _flat(record: Record) -> Record:
    ranked = enumerate(record.get("top", ()), 1)
    return {**record, **{f"{key}_{rank}": each[key] for rank, each in ranked for key in _GUESS}}


class _Table:
    """Printed batch by batch, so its widths come from the names and not from the answers."""

    def __init__(self, names: Iterable[str], classes: Iterable[str]) -> None:
        self._widths = [
            max(cell_len(printable(text)) for text in column)
            for column in (["Image", *names], ["Class", *classes])
        ]
        titles = self._line("Image", "Class", "Probability")
        self._header = [titles, rule(len(titles))]

    def add(self, photos: Sequence[Photo]) -> None:
        if lines := [line for photo in photos for line in self._lines(photo)]:
            print_lines([*self._header, *lines])
            self._header = []

    def _lines(self, photo: Photo) -> Iterator[str]:
        for rank, answer in enumerate(photo.answers):
            line = self._line("" if rank else photo.name, answer.label, f"{answer.probability:.1%}")
            yield line if rank or answer.sure else f"{line}   not sure"

    def _line(self, name: str, label: str, probability: str) -> str:
        cells = zip(map(printable, (name, label)), self._widths, strict=True)
        padded = (text + " " * (width - cell_len(text)) for text, width in cells)
        return "   ".join([*padded, probability.rjust(len("Probability"))])
