import pytest

from prunery.papers.studies import study_page
from prunery.papers.studies.cells import Cell, Condition


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("sparsities", [[0], [0.5], [0.9], [0.999], [0.9, 0.9995]])
def test_the_sparsity_axis_rises_and_has_room_for_every_point(monkeypatch, sparsities):
    monkeypatch.setattr(study_page, "data_uri", lambda figure: figure)
    cells = [
        Cell(Condition("resnet20", "cifar10", "magnitude", each), "bacp", "bacp", {1: 90})
        for each in sparsities
    ]
    (figure,) = study_page._accuracy_plots(cells)
    left, right = figure.axes[0].get_xlim()
    assert all(left / 1.1 > 1 - each > right * 1.1 for each in sparsities)
