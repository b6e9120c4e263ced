import re
import shlex
import warnings
from pathlib import Path

import pytest
import yaml

from prunery.cli.flags import given_settings
from prunery.cli.main import main
from prunery.cli.parser import COMMANDS, build_parser
from prunery.papers.sweeps.grid import expand
from prunery.runs.settings.run import Start
from prunery.runs.settings.schema import flag
from prunery.train.recipes.registry import RECIPES, declared, recipe_class, warn_of_ignored
from tests.helpers import ROOT, TINY


def printed_by(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    return capsys.readouterr().out


def ignored(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        request = given_settings(build_parser()[0].parse_args(words.split()))
        warn_of_ignored(request.typed, request.resolve(Start()))
    return [str(each.message).split()[0] for each in caught]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_one_screen_with_an_example_that_parses(command, capsys):
    lines = printed_by(f"{command} --help", capsys).splitlines()
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 80
    assert build_parser()[0].parse_args(shlex.split(lines[-1])[1:]).command == (command or "fit")


@pytest.mark.parametrize("command", ["prune", "train"])
def test_help_all_has_every_setting(command, capsys):
    listed = set(re.findall(r"^  (--[\w-]+)", printed_by(f"{command} --help-all", capsys), re.M))
    assert listed >= set(map(flag, declared(command)))


@pytest.mark.parametrize("recipe", RECIPES["prune"])
def test_every_flag_of_another_recipe_is_named_even_at_its_default(recipe):
    others = declared("prune").keys() - recipe_class("prune", recipe).declared().keys()
    values = {name: declared("prune")[name].neutral_value for name in others}
    typed = {flag(name): value for name, value in values.items() if value is not None}
    words = " ".join(name if value is True else f"{name} {value}" for name, value in typed.items())
    assert sorted(ignored(f"prune --pretrained --recipe {recipe} {words}")) == sorted(typed)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("train --pruning-rate 0.9 --alpha-mixup 2", ["--alpha-mixup", "--pruning-rate"]),
        ("train --pruning-rate 0.9 --prune soft_filter --alpha-mixup 2 --regularize mixup", []),
        ("train --prune soft_filter --epochs 2 --prune-start-epoch 9", ["--prune-start-epoch"]),
        ("train --schedule cosine --gamma 0.2 --patience 3", ["--gamma", "--patience"]),
        ("prune --weights w.pt --dense-lr 0.1", ["--dense-lr"]),
        ("prune --recipe iterative --distill-temperature 3", ["--distill-temperature"]),
        ("prune --recipe bacp --pretrained --head absent --head-width 9", ["--head-width"]),
        (f"prune --config {ROOT}/tests/fixtures/format-1/run/config.yaml", []),
    ],
)
def test_a_flag_that_the_other_flags_make_idle_is_named(words, named):
    assert sorted(ignored(words)) == named


def test_a_run_names_an_idle_flag(cli, npz):
    printed = cli(f"train {TINY} --dataset {npz} --epochs 1 --pruning-rate 0.5").err
    assert "--pruning-rate has no effect without --prune soft_filter" in printed


def test_a_grid_is_warned_only_of_what_no_cell_uses():
    grid = {"base": {"round_to": 4, "head": "absent"}, "axes": {"recipe": ["filters", "iterative"]}}
    Path("grid.yaml").write_text(yaml.safe_dump(grid))
    with pytest.warns() as caught:
        expand(Path("grid.yaml"), {})
    assert [str(each.message).split()[0] for each in caught] == ["--head"]
