import pytest
import torch

from prunery import PruneryError
from prunery.data.dataset import prepare
from prunery.data.opening import open_source
from prunery.data.split import Split
from prunery.train.feed import Feed
from prunery.train.hardware import Hardware, choose_device
from tests.nets import tiny


def test_ranks_never_share_a_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert choose_device("cuda:2").index == 2
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        assert {choose_device(name).index for name in ("cuda", "cuda:0", f"cuda:{rank}")} == {rank}
        with pytest.raises(PruneryError, match="CUDA_VISIBLE_DEVICES"):
            choose_device("cuda:2")


def test_predicting_is_true_float32_and_uploads_no_training_set(npz, monkeypatch):
    data, model, seen = prepare(open_source(str(npz), None, None)), tiny(), set()
    monkeypatch.delattr(Split, "to")
    model.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision))
    feed = Feed(data, Hardware(torch.device("cpu")), 16, False, torch.contiguous_format)
    feed.predict(model, data.test)
    assert seen == {"ieee"}
    assert torch.backends.cudnn.allow_tf32
