"""Reasons not to take a run's accuracy at its word."""

from collections.abc import Iterator

from prunery.runs.report.findings import Call, Finding, Step, score_new_images
from prunery.runs.result import Result, score_words

# Fewer copies than this move an accuracy by under a point, and public datasets have some.
_MANY_COPIES = 0.01
_HEAVY_SHARE = 0.1
# Each cause, and its cure.
_CAUSES = {
    "random": (
        "The Dataset changes its test images at random.",
        "Give `test` a Dataset that does not augment.",
    ),
    "scale": (
        "The Dataset's values do not fit the recorded normalisation.",
        "Give the Dataset's `mean` and `std`.",
    ),
    "pixels": (
        "The Dataset prepares a picture otherwise than predict, which turns it upright, {fits} "
        "and normalises it as RGB or grey.",
        "Give the image folder as the data, and train the model on that.",
    ),
    "blue first": (
        "The Dataset gives blue first (BGR), as OpenCV does, and predict gives red first.",
        "Let the Dataset give RGB, and begin the model's forward with x = x.flip(1).",
    ),
    "rounding": (
        "Their pixels differ only by rounding, so the model is undecided about them.",
        "Train the model for longer.",
    ),
}


def doubts(result: Result) -> Iterator[Finding]:
    yield from picture_doubts(result)
    yield from _copies(result)
    tested = [row["name"] for row in result.by_class if row["images"]]
    if len(tested) == 1 and result.unlabelled:
        yield Finding(
            f"The dense model calls every test image {tested[0]}.",
            Call.MEASURE,
            "the dense model always gives one answer here, so agreement shows nothing.",
            Step("Check that these are its kind of images, and --image-size, --mean and --std."),
        )
    elif len(tested) == 1:
        yield Finding(
            f"Every test image is of the class {tested[0]}, so a model that always says so would "
            f"score 100%. Validation accuracy is {result.val_accuracy:.1f}%.",
            Call.MEASURE,
            "the test images are all of one class, and cannot judge the model.",
            score_new_images(),
        )
    if result.start_may_know_test:
        yield Finding(
            "The test images were drawn from the training images. If the model that you gave "
            "was trained on those, both accuracies are too high."
        )
    yield from map(Finding, result.data_notes or ())


def picture_doubts(result: Result) -> Iterator[Finding]:
    if not (check := result.picture_check):
        return
    resize = (result.preprocess or {}).get("resize")
    fits = "takes its largest centred crop"
    if resize:
        fits = f"resizes it to {'x'.join(map(str, resize))}, crops its centre"
    if "error" in check:
        yield Finding(
            f"predict could not label the test pictures. {check['error']}",
            Call.SHIP_WITH_CARE,
            "the model file takes prepared batches, but not these pictures.",
            Step("Prepare batches as your Dataset does, and call prunery.Engine on them."),
        )
    elif check["differing"]:
        count, counted, served = check["pictures"], check["counted_right"], check["served_right"]
        right = "agreed" if result.unlabelled else "were right"
        heavy = counted - served > _HEAVY_SHARE * count
        cause, cure = _CAUSES[check["cause"]]
        yield Finding(
            f"Of {count} test pictures sent through predict, {check['differing']} got another "
            f"label than was counted ({check['example']}, for one): {served} {right}, against "
            f"{counted}. {cause.format(fits=fits)}",
            Call.STOP if heavy else None if check["cause"] == "rounding" else Call.MEASURE,
            "predict does not give the labels that this report counted.",
            Step(cure),
        )
    elif not check["originals"]:
        yield Finding(
            "The Dataset shows no files, so predict was checked only on pictures of the model's "
            f"size. Given a picture of another size, it {fits}."
        )


def _copies(result: Result) -> Iterator[Finding]:
    if not (copies := result.copies):
        return
    tests, vals = result.test_images, copies["val_images"]
    if count := copies["test_in_train"]:
        rest = copies["accuracy_on_the_rest"]
        yield Finding(
            f"{count:,} of {tests:,} test images are copies of training images "
            f"({copies['example']}, for one)."
            + (
                ""
                if rest is None
                else f" On the others the model {score_words(rest, result.unlabelled)}."
            ),
            Call.MEASURE if count >= _MANY_COPIES * tests else None,
            f"test images copy training images, so the {result.metric} may be too high.",
            score_new_images(),
        )
    if (count := copies["test_in_val"]) >= _MANY_COPIES * tests:
        yield Finding(
            f"{count:,} of {tests:,} test images are copies of validation images.",
            Call.MEASURE,
            "test images copy the validation images, which choose the model.",
            score_new_images(),
        )
    if (count := copies["val_in_train"]) >= _MANY_COPIES * vals:
        yield Finding(
            f"{count:,} of {vals:,} validation images are copies of training images.",
            Call.MEASURE if result.limits.on_accuracy and result.candidates else None,
            "the budget was met on validation images that copy training images.",
            score_new_images(),
        )
