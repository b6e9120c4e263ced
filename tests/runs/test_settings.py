from pathlib import Path

import pytest

from prunery import PruneryError
from prunery.runs.settings.yaml_file import read_yaml
from tests import helpers

CLEAN = "decay: 0.0005\nbatch_size: 10\naugment: false\nclasses: ['no', '007']\n"


def resolved(**values):
    return helpers.resolved("prune", values)


def parse(content):
    Path("s.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return helpers.resolved("prune", read_yaml(Path("s.yaml")))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# mine\ndecay: 5e-4\nbatch-size: 010\naugment: No\nclasses: [no, 007]\nlr:\n",
        '{"decay": "5e-4", "batch_size": 10.0, "augment": false, "classes": "no,007"}',
    ],
)
def test_yaml_as_people_save_it(content):
    assert parse(content) == resolved(
        decay=5e-4, batch_size=10, augment=False, classes=("no", "007")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs: 1\nepochs: 2", "line 2.*twice"),
        ("epochs:\n\t- 2", "line 2"),
        ("", "name: value"),
        ("epochs:\xa02\nlr: 1", "no-break"),
        ("epochs:2", "name: value"),
        ("epoch: 2", "Did you mean epochs"),
        ("sparsity: 0,9", "takes a number"),
        ("epochs: [1, 2]", "one value"),
        ("arch: !!python/name:os.system", "not valid YAML"),
        ("arch: café".encode("cp1252"), "UTF-8"),
        ("#" * (1 << 21), "1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unclear_yaml_names_the_cause(content, message):
    with pytest.raises(PruneryError, match=message):
        parse(content)


def test_the_papers_protocol_is_the_arms_default():
    bacp = resolved(recipe="bacp", pretrained=True)
    assert (bacp.epochs, bacp.dense_epochs, bacp.batch_size, bacp.lr, bacp.ramp_end) == (
        75,
        100,
        512,
        0.1,
        0.8,
    )
    assert set(bacp.loss_weights().values()) == {0.25}
    assert resolved(recipe="iterative").lr == 0.01
    assert resolved(recipe="ce-only", arch="torchvision:vgg11").lr == 0.05
    dense = bacp.dense_stage()
    assert (dense.lr, dense.schedule, dense.warmup, dense.patience) == (0.01, "linear", 0.1, 20)
