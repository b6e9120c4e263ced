"""Reasons not to take a run's accuracy at its word."""

from collections.abc import Iterator
from typing import NamedTuple

from prunery.runs.result import Result, score_words

# Fewer copies than this move an accuracy by under a point, and public datasets have some.
_MANY_COPIES = 0.01
_HEAVY_SHARE = 0.1
_CAUSES = {
    "random": "The Dataset changes its test images at random. Give `test` one that does not.",
    "scale": "The Dataset's values do not fit the recorded normalisation. Give its mean and std.",
    "pixels": "The Dataset prepares a picture otherwise than predict, which turns it upright, "
    "{fits} and normalises it as RGB or grey. Prepare batches as the Dataset does and call the "
    "engine on them, or give the image folder as the data and train the model on that.",
    "blue first": "The Dataset gives blue first (BGR), as OpenCV does, and predict gives red "
    "first. Let the Dataset give RGB, and begin the model's forward with x = x.flip(1).",
    "rounding": "Their pixels differ only by rounding, so the model is undecided about them.",
}


class Doubt(NamedTuple):
    """With no `level`, it is only worth knowing."""

    reason: str
    level: str | None = None
    headline: str = ""


def doubts(result: Result) -> Iterator[Doubt]:
    yield from picture_doubts(result)
    yield from _copies(result)
    tested = [row["name"] for row in result.by_class if row["images"]]
    if len(tested) == 1 and result.unlabelled:
        yield Doubt(
            f"The dense model calls every test image {tested[0]}. Check that they are its kind of "
            "images, and --image-size, --mean and --std.",
            "caution",
            "The dense model always gives one answer here, so agreement shows nothing.",
        )
    elif len(tested) == 1:
        yield Doubt(
            f"Every test image is of the class {tested[0]}, so a model that always says so would "
            f"score 100%. Validation accuracy is {result.val_accuracy:.1f}%.",
            "caution",
            "The test images are all of one class, and cannot judge the model.",
        )
    if result.start_may_know_test:
        yield Doubt(
            "The test images were drawn from the training images. If the model that you gave "
            "was trained on those, both accuracies are too high."
        )
    yield from map(Doubt, result.data_notes or ())


def picture_doubts(result: Result) -> Iterator[Doubt]:
    if not (check := result.picture_check):
        return
    resize = (result.preprocess or {}).get("resize")
    fits = "takes its largest centred crop"
    if resize:
        fits = f"resizes it to {'x'.join(map(str, resize))}, crops its centre"
    if "error" in check:
        yield Doubt(
            f"predict could not label the test pictures. {check['error']}",
            "caution",
            "The model file takes prepared batches, but not these pictures.",
        )
    elif check["differing"]:
        count, counted, served = check["pictures"], check["counted_right"], check["served_right"]
        right = "agreed" if result.unlabelled else "were right"
        heavy = counted - served > _HEAVY_SHARE * count
        yield Doubt(
            f"Of {count} test pictures sent through predict, {check['differing']} got another "
            f"label than was counted ({check['example']}, for one): {served} {right}, against "
            f"{counted}. {_CAUSES[check['cause']].format(fits=fits)}",
            "bad" if heavy else None if check["cause"] == "rounding" else "caution",
            "predict does not give the labels that this report counted.",
        )
    elif not check["originals"]:
        yield Doubt(
            "The Dataset shows no files, so predict was checked only on pictures of the model's "
            f"size. Given a picture of another size, it {fits}."
        )


def _copies(result: Result) -> Iterator[Doubt]:
    if not (copies := result.copies):
        return
    tests, vals = result.test_images, copies["val_images"]
    if count := copies["test_in_train"]:
        rest = copies["accuracy_on_the_rest"]
        yield Doubt(
            f"{count:,} of {tests:,} test images are copies of training images "
            f"({copies['example']}, for one)."
            + (
                ""
                if rest is None
                else f" On the others the model {score_words(rest, result.unlabelled)}."
            ),
            "caution" if count >= _MANY_COPIES * tests else None,
            f"Test images copy training images, so the {result.measure} may be too high.",
        )
    if (count := copies["test_in_val"]) >= _MANY_COPIES * tests:
        yield Doubt(
            f"{count:,} of {tests:,} test images are copies of validation images.",
            "caution",
            "Test images copy the validation images, which choose the model.",
        )
    if (count := copies["val_in_train"]) >= _MANY_COPIES * vals:
        yield Doubt(
            f"{count:,} of {vals:,} validation images are copies of training images.",
            "caution" if result.search or result.goal else None,
            "The budget was met on validation images that copy training images.",
        )
