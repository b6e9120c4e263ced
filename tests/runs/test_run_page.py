import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from prunery.runs.folder import RunFolder
from prunery.runs.report.hidden_paths import HiddenPaths, image_name
from prunery.runs.report.run_page import write_run_page
from prunery.runs.report.terms import Terms
from tests.helpers import ROOT

OLD_RUN = ROOT / "tests" / "fixtures" / "format-1" / "run"


def test_a_run_from_before_review_json_has_lost_nothing(cli):
    assert not cli(["report", OLD_RUN, "--out", "page"]).err
    page = Path("page/report.html").read_text()
    assert "Accuracy by class" in page and "gets wrong" not in page
    changes = RunFolder(OLD_RUN).read_changes()
    assert page.count("image/png") == sum("png" in change for change in changes)


def test_a_term_is_explained_once_and_so_are_those_in_its_meaning():
    terms = Terms()
    assert [name for name, _ in terms.new_in("Sparsity of the dense model")] == [
        "Sparsity",
        "Dense model",
        "Weights",
    ]
    assert terms.new_in("dense weights") == []


def test_paths_are_hidden_wherever_the_run_names_them():
    Path("config.yaml").write_text("weights: /home/al/runs/a/stages/x.pt\nval: /mnt/b c/val\n")
    result = RunFolder(OLD_RUN).read_result()
    result.arch = "hf:/opt/al/net"
    paths = HiddenPaths(RunFolder("."), result)
    said = "/home/al/runs/a has no record; hf:/opt/al/net; /mnt/b c/val/t.csv; train/mnt/1.jpg"
    assert paths.text(said) == "…/a has no record; hf:…/net; …/val/t.csv; train/mnt/1.jpg"
    assert paths.config == "weights: …/x.pt\nval: …/val\n"
    names = [image_name(each) for each in ("/home/al/1.jpg", "../al/1.jpg", "cat/1.jpg")]
    assert names == ["…/1.jpg", "…/1.jpg", "cat/1.jpg"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_nothing_is_wider_than_a_phone(pruned_run, drawn):
    result = RunFolder(pruned_run).read_result()
    result.macs = result.dense_macs = 4_089_184_256
    result.by_class += [result.by_class[0] | {"name": "long" * 20}] * 20
    write_run_page(RunFolder(pruned_run), result, Path("page.html"))
    # A frame, since the browser's window cannot be so narrow.
    Path("phone.html").write_text(
        """<iframe src="page.html" width="360" onload="const page = this.contentDocument;
        page.querySelectorAll('details').forEach(each => each.open = true);
        document.title = JSON.stringify([...page.querySelectorAll('img, td, th, pre, p')]
            .map(each => each.getBoundingClientRect().left + each.scrollWidth))"></iframe>"""
    )
    flags = "--headless --no-sandbox --disable-background-networking --allow-file-access-from-files"
    command = ["chromium", *flags.split(), "--user-data-dir=profile", "--dump-dom"]
    shown = subprocess.run(
        [*command, Path("phone.html").resolve().as_uri()], capture_output=True, timeout=120
    )
    edges = json.loads(re.search(rb"<title>(.*)</title>", shown.stdout)[1])
    assert len(edges) > 100 and max(edges) <= 360
