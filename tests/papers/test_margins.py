import csv
import io

from prunery.papers.studies.cells import Cell, Condition
from prunery.papers.studies.margins import find_margins, find_regimes
from prunery.papers.studies.study_tables import published_accuracy
from prunery.papers.studies.tables import Table, as_csv, as_latex, as_markdown


def cell(sparsity, method, *accuracies):
    condition = Condition("torchvision:resnet34", "cifar10", "magnitude", sparsity)
    return Cell(condition, method, method, dict(enumerate(accuracies, 1)))


CELLS = [
    *(
        cell(0.9, "iterative", 90, 92, 94),
        cell(0.9, "bacp", 90, 91, 92),
        cell(0.9, "ce-only", 89, 89, 89),
    ),
    *(
        cell(0.99, "iterative", 72, 60, 60),
        cell(0.99, "bacp", 70, 70, 70),
        cell(0.99, "ce-only", 68, 68, 68),
    ),
    *(cell(0.995, "iterative", 50, 50, 50), cell(0.995, "bacp", 51, 48, 48)),
    *(cell(0.999, "iterative", 30, 30, 30), cell(0.999, "bacp", 50, 50, 50)),
    *(cell(0.9995, "iterative", 10, 10, 10), cell(0.9995, "bacp", 10, 11, 12)),
]


def test_cells_margins_and_their_parts():
    assert (CELLS[0].mean, CELLS[0].deviation, cell(0.5, "bacp", 3).deviation) == (92, 2, None)
    margins = find_margins(CELLS)
    assert [m.points for m in margins] == [-1, 6, -1, 20, 1]
    assert [(m.from_augmentation, m.from_objective) for m in margins[:3]] == [
        (-3, 2),
        (4, 2),
        (None, None),
    ]
    assert [m.at_chance for m in margins] == [False] * 4 + [True]
    assert [published_accuracy(each) for each in CELLS[7:10]] == [None, 76.32, 81.65]


def test_regimes_with_and_without_held_out_seeds():
    found = {
        (r.name, r.held_out): (r.cells, r.margin, round(r.win_rate))
        for r in find_regimes(find_margins(CELLS))
    }
    assert found == {
        ("damaged", False): (3, 6, 67),
        ("intact", False): (1, -1, 0),
        ("all", False): (4, 2.5, 50),
        ("damaged", True): (2, 9, 50),
        ("between", True): (1, 10, 100),
        ("intact", True): (1, -1.5, 0),
        ("all", True): (4, 4.25, 50),
    }


def test_names_stay_text_in_every_format():
    table = Table("t", "T", "", ("Model", "Margin"), [("=1+a_b|<c>%\\", -1.5)])
    assert list(csv.reader(io.StringIO(as_csv(table).decode("utf-8-sig"))))[1] == [
        "'=1+a_b|<c>%\\",
        "-1.5",
    ]
    assert r"| =1+a\_b\|\<c\>%\\ | -1.50 |" in as_markdown(table)
    assert r"=1+a\_b\textbar{}\textless{}c\textgreater{}\%\textbackslash{} & -1.50" in as_latex(
        table
    )
