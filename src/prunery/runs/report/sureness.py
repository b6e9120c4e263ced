"""What "not sure" is worth, in one sentence."""

from collections.abc import Iterator

from prunery.runs.report.findings import Finding
from prunery.runs.result import Result


def sureness_findings(result: Result) -> Iterator[Finding]:
    if not (found := result.confidence):
        return
    rule = f'It answers "not sure" below {found["threshold"]:.0%} or to a blank picture'
    sure, unsure = found["sure_test_accuracy"], found["unsure_test_accuracy"]
    if sure is None or unsure is None:
        yield Finding(f"{rule}, which is {'every' if sure is None else 'no'} test image.")
        return
    count = result.test_images - found["sure_test_images"]
    yield Finding(
        f"{rule}, as for {count:,} of the {result.test_images:,} test images: its {result.metric} "
        f"is {unsure:.1f}% on those, and {sure:.1f}% on the rest."
    )
