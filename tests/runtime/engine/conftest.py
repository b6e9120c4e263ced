import pytest

from prunery_runtime.engine.target import TARGETS, host_targets


@pytest.fixture
def every_isa(monkeypatch):
    """Those that the host lacks have their own vectors and tiles, in the host's instructions."""
    for isa in TARGETS.keys() - host_targets().keys():
        monkeypatch.setitem(host_targets(), isa, TARGETS[isa].on_host())
    return list(TARGETS)
