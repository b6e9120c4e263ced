from prunery.runs.folder import RunFolder, versioned
from tests.helpers import ROOT, result_of


def test_a_result_is_written_as_it_was_read(pruned_run):
    for folder in (pruned_run, ROOT / "tests/fixtures/format-1/run"):
        assert versioned(RunFolder(folder).read_result().as_dict()) == result_of(folder)
