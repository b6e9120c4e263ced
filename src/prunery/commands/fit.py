"""The `fit` job."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from prunery.commands.inputs.earlier_fit import EarlierFit, read_earlier_fit
from prunery.commands.inputs.photos import (
    FEATURE_SIDE,
    digest_of,
    read_photos,
    read_unlabelled,
    with_unlabelled,
)
from prunery.commands.run.finish import Outcome, finish_run
from prunery.commands.run.review import Judge, seconds_to_review
from prunery.compress.fit.building import BASELINE_STAGE, Builder, start_of
from prunery.compress.fit.clock import BASELINE_EPOCHS, Clock
from prunery.compress.fit.levels import SURE_LEVEL
from prunery.compress.fit.measurements import AgainstBaseline
from prunery.compress.fit.photos import Photos
from prunery.compress.fit.starts import (
    BASELINE,
    SIDES,
    SMALL_ARCH,
    Start,
    archs_named,
    fetch_weights,
)
from prunery.compress.fit.strategy import Rounds
from prunery.compress.fit.teacher import (
    TEACHER_ARCH,
    teachers_labels,
    teachers_weights,
    with_taught,
)
from prunery.compress.search.loop import Proposal, pick, search
from prunery.data import built_in
from prunery.data.history import History
from prunery.data.opening import check_dataset_name
from prunery.data.photo_store import PhotoStore
from prunery.data.split import Split
from prunery.data.split_record import read_split, write_split
from prunery.importers.models.build import build_model
from prunery.importers.models.weights import read_state
from prunery.runs.claim import choose_seed, claimed
from prunery.runs.folder import RunFolder
from prunery.runs.limits import Limits
from prunery.runs.lost_files import clear_to_go_on, lost_files, reopen, require_candidates
from prunery.runs.record import as_recorded, run_name, with_absolute_paths
from prunery.runs.report.summary import costs_text, ms_text, size_text
from prunery.runs.result import Candidate, JobFacts, goal_record
from prunery.runs.settings.fit import STORED_SIDE, FitSettings
from prunery.terminal import say
from prunery.train.hardware import faster_precision, open_hardware
from prunery.train.loop import Trainer
from prunery.train.monitor import check_loggers, open_monitor
from prunery_runtime.atomic import write_atomically
from prunery_runtime.errors import PruneryError

_BASELINE_EPOCHS_FROM_A_RUN = 3
# The finish takes as long as measuring so many candidates, and a step for so many test photos.
_MEASURINGS_TO_FINISH, _TEST_PHOTOS_FOR_A_STEP = 2, 45


def run_fit(
    request: FitSettings, out: str | Path | None = None, began: float | None = None
) -> RunFolder:
    """`began` is when the user's wait did, by time.monotonic. Ctrl-C ends the search, and the
    run is finished with the best model so far."""
    began = began or time.monotonic()
    check_dataset_name(request.dataset)
    check_loggers(request)
    request = with_absolute_paths(request)
    folder = RunFolder(out or Path("runs", run_name(request)))
    request = as_recorded(request, folder)
    settings = request.fixing(seed=choose_seed(folder, request.seed)).resolve(request.start)
    earlier = read_earlier_fit(settings.from_run) if settings.from_run else None
    if earlier:
        settings = settings.fixing(
            **{n: v for n, v in earlier.training.items() if not request.has(n)}
        )
    with ExitStack() as stack:
        job = _Job(settings, folder, Clock(settings.minutes, began), earlier, stack)
        if builder := job.open():
            job.finish(builder, job.search(builder))
    return folder


@dataclass
class _Job:
    settings: FitSettings
    folder: RunFolder
    clock: Clock
    earlier: EarlierFit | None
    stack: ExitStack
    unlabelled: Split | None = None
    decoding_seconds: float = 0.0
    stopped: bool = False

    def __post_init__(self) -> None:
        settings, earlier = self.settings, self.earlier
        self.limits = Limits.of(settings.as_dict())
        if earlier:
            self.limits = self.limits.after(earlier.limits)
        self.against_baseline = self.limits == Limits()
        archs, sides = archs_named(settings.arch), SIDES
        if earlier and not settings.arch:
            archs, sides = [earlier.start.arch], (earlier.start.side,)
        learnt = earlier.backbones if earlier else {}
        self.backbones = fetch_weights([a for a in archs if a not in learnt] or [SMALL_ARCH])
        self.imagenet = self.backbones[SMALL_ARCH]
        self.backbones |= learnt
        if settings.unlabelled:
            self.backbones[TEACHER_ARCH] = teachers_weights()
        self.starts = [
            Start(arch, side)
            for arch in archs
            for side in ((settings.image_size,) if settings.image_size else sides)
            if arch in self.backbones
        ]
        self.baseline_epochs = _BASELINE_EPOCHS_FROM_A_RUN if earlier else BASELINE_EPOCHS

    def open(self) -> Builder | None:
        """Read the photos and take the folder. None if its run has had its minutes."""
        settings, folder, earlier, enter = (
            self.settings,
            self.folder,
            self.earlier,
            self.stack.enter_context,
        )
        hardware = faster_precision(enter(open_hardware(settings)), settings)
        if hardware.ranks > 1:
            raise PruneryError("`fit` is one process. Run it without torchrun.")
        shape = (3, BASELINE.side, BASELINE.side)
        net = build_model(BASELINE.arch, 2, shape, pretrained=self.backbones[BASELINE.arch])
        self.clock.time_baseline(net, hardware)
        store = self._store(STORED_SIDE)
        store.watch = partial(self._watch_decoding, time.monotonic())
        known = (folder.holds_training and read_split(folder)) or (earlier and earlier.history)
        net = self._frozen_net().to(hardware.device)
        data = read_photos(
            settings, store, net, known or History(), earlier.classes if earlier else []
        )
        # The demo must run on any machine.
        if settings.dataset not in built_in.NAMES:
            self._require_baseline(len(data.train), 0)
        history = data.history or History()
        digests = {"dataset": data.digest, "from_run": earlier.digest if earlier else None}
        if settings.unlabelled:
            store.watch = lambda *_: None
            self.unlabelled = read_unlabelled(settings.unlabelled, store, net, data)
            digests["unlabelled"] = digest_of(self.unlabelled)
            history = with_unlabelled(history, self.unlabelled)
        check_folder = enter(claimed(folder, settings, digests))
        if folder.finished:
            result = folder.read_result()
            had_its_time = (
                result.fit
                and not result.fit["stopped"]
                and result.fit["minutes"] >= settings.minutes
            )
            if had_its_time and not lost_files(folder, result):
                reopen(folder)
                say(f"{folder.path} is finished already. With more --minutes it goes on.")
                return None
        require_candidates(folder, read_state)
        clear_to_go_on(folder)
        write_split(folder, history)
        say(
            f"{len(data.train):,} photos to train on, {len(data.val):,} to choose by and "
            f"{len(data.test):,} to test on, in {len(data.classes)} classes; seed {settings.seed}"
        )
        say(f"{'Going on in' if folder.goal.exists() else 'Writing to'} {folder.path}")
        photos, monitor = (
            Photos(data, data.train, settings, hardware),
            enter(open_monitor(settings, folder.path)),
        )
        trainer = Trainer(
            net, photos.feed(BASELINE.side), folder, settings.seed, monitor, (), check_folder
        )
        measurements = AgainstBaseline(trainer, self.limits)
        self.clock.began -= measurements.notes.get("seconds", 0)
        monitor.deadline = self.clock.deadline
        return Builder(photos, self.backbones, measurements, self.clock)

    def search(self, builder: Builder) -> list[Candidate]:
        measurements, limits = builder.measurements, self.limits
        baseline = self._baseline(builder)
        if self.against_baseline:
            # Its own weights in int16 always count, so that there is always a model.
            least = min(measurements.baseline_accuracy, baseline["val_accuracy"])
            self.limits = limits = Limits(min_accuracy=max(least, 1e-6))
        self._keep_best(builder)
        try:
            self._teach(builder)
            self._reserve(builder)
            level = self.earlier.level if self.earlier else SURE_LEVEL
            rounds = Rounds(builder, self.starts, limits, level, self.against_baseline)
            search(rounds, limits, partial(self._build, builder), announce=True)
        except KeyboardInterrupt:
            self.stopped = True
            say("Stopped. Finishing with the best model so far; Ctrl-C again leaves it untested.")
        return self._candidates(builder)

    def finish(self, builder: Builder, candidates: list[Candidate]) -> None:
        best = self._best(candidates) or min(candidates, key=self._distance)
        start, trainer, notes = start_of(best), builder.trainer, builder.measurements.notes
        # The notes have the last round, which more minutes must not repeat.
        builder.measurements.write()
        taught = notes.get("taught", ()) if start != BASELINE else ()
        ours, theirs = builder.photos.to_test(self._store(start.side), self._store(BASELINE.side))
        builder.enter(start, best["name"])
        trainer.feed.data = ours
        goal = "size" if self.limits.on_cost and not self.limits.max_ms else "speed"
        stages = builder.lineage(best["name"])
        facts: JobFacts = {
            "arch": start.arch,
            "recipe": "fit",
            "start_may_know_test": False,
            "given_nonzero_weights": None,
            "dense_val_accuracy": builder.measurements.baseline_accuracy,
            "goal": goal_record(goal, self.limits, len(ours.val), candidates, stages),
            "fit": {
                "minutes": self.settings.minutes,
                "stopped": self.stopped,
                "against_baseline": self.against_baseline,
                "taught_images": sum(label >= 0 for label in taught),
            },
        }
        clear_to_go_on(self.folder)
        baseline = builder.net(BASELINE, BASELINE_STAGE).eval()
        judge = Judge(self._frozen_net(), builder.photos.at(FEATURE_SIDE), saw_labels=False)
        finish_run(self.settings, trainer, Outcome(best["name"], baseline, facts, theirs, judge))

    def _frozen_net(self) -> nn.Module:
        shape = (3, BASELINE.side, BASELINE.side)
        return build_model(SMALL_ARCH, 2, shape, pretrained=self.imagenet)

    def _store(self, side: int) -> PhotoStore:
        """With the run, since a folder for temporary files may be in memory."""
        path = self.folder.path.absolute()
        folder = next(each for each in (path, *path.parents) if each.is_dir())
        return self.stack.enter_context(closing(PhotoStore(side, folder)))

    def _watch_decoding(self, began: float, done: int, to_come: int) -> None:
        self.decoding_seconds = (time.monotonic() - began) / max(1, done)
        self._require_baseline(done + to_come, self.decoding_seconds * to_come)

    def _require_baseline(self, photos: int, decoding: float) -> None:
        if not (self.folder.finished or self.folder.stage_model(BASELINE_STAGE).exists()):
            self.clock.require_baseline(photos, self.baseline_epochs, decoding)

    def _baseline(self, builder: Builder) -> Candidate:
        measurements = builder.measurements
        if BASELINE_STAGE in builder.records:
            builder.enter(BASELINE, BASELINE_STAGE)
            measurements.adopt_baseline()
        else:
            say(f"Training the baseline: MobileNetV3-small at {BASELINE.side} pixels")
        facts = {**BASELINE._asdict(), "parent": None, "margin": 0.0}
        phases = partial(builder.plain, self.baseline_epochs)
        candidate = builder.build(Proposal(BASELINE_STAGE, phases=phases, facts=facts))
        takes = f"{ms_text(measurements.baseline_ms)} and {size_text(measurements.baseline_bytes)}"
        if board := self.limits.target:
            takes = f"{costs_text(candidate)} on {board.label}"
        say(
            f"The baseline scores {measurements.baseline_accuracy:.1f}% in validation, "
            f"and takes {takes}."
        )
        return candidate

    def _teach(self, builder: Builder) -> None:
        if not self.unlabelled:
            return
        notes, photos = builder.measurements.notes, builder.photos
        if "taught" not in notes:
            notes["taught"] = teachers_labels(builder, self.unlabelled)
        photos.pool = with_taught(photos.data.train, self.unlabelled, notes["taught"])
        taught = len(photos.pool) - len(photos.data.train)
        say(f"{taught:,} of the {len(self.unlabelled):,} unlabelled photos are trained on.")

    def _reserve(self, builder: Builder) -> None:
        clock, tests = self.clock, len(builder.photos.data.test)
        each = self.decoding_seconds + clock.step_seconds(BASELINE) / _TEST_PHOTOS_FOR_A_STEP
        clock.reserve = _MEASURINGS_TO_FINISH * clock.chore("measure", BASELINE) + tests * each
        clock.reserve += seconds_to_review(60 * clock.minutes)

    def _build(self, builder: Builder, proposal: Proposal) -> Candidate:
        candidate = builder.build(proposal)
        if not proposal.probe:
            self._keep_best(builder)
        return candidate

    def _candidates(self, builder: Builder) -> list[Candidate]:
        settled = (each for each in builder.records.values() if each["settled"])
        return [each | {"fits": self.limits.allow(each)} for each in settled]

    def _best(self, candidates: Sequence[Candidate]) -> Candidate | None:
        return pick([each for each in candidates if each["fits"]], self.limits)

    def _distance(self, candidate: Candidate) -> tuple[bool, float, float]:
        over = max(1, self.limits.cost_ratio(candidate))
        return "fault" in candidate, over, -candidate["val_accuracy"]

    def _keep_best(self, builder: Builder) -> None:
        """So that a run that is killed leaves a model within the limits."""
        if best := self._best(self._candidates(builder)):
            write_atomically(self.folder.model, self.folder.stage_model(best["name"]).read_bytes())
