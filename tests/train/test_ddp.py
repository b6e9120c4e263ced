import json
import subprocess
import sys
from pathlib import Path

from tests.helpers import TINY, result_of

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]


def test_two_ranks_agree_write_once_and_resume(npz):
    words = f"tests.train.two_ranks prune {TINY} --dataset {npz} --epochs 3 --dense-epochs 2"
    # The paper's rate teaches nothing in two epochs, and a run with no sound dense model fails.
    words += " --dense-lr 0.1"
    subprocess.run(TORCHRUN + words.split(), check=True, timeout=400)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1))
    assert first["digests"] == second["digests"]
    assert first["writes"] > 0 == second["writes"]
    for name in ("magnitude", "snip-it", "wanda", "default", "refit"):
        assert result_of(name)["sparsity"] == 0.75
    assert result_of("resumed")["weights_digest"] == result_of("snip-it")["weights_digest"]


def test_torchrun_shares_a_drawn_seed_prints_once_and_leaves_no_threads(npz):
    words = f"tests.train.leaving train {TINY} --seed 0 --dataset {npz} --epochs 2"
    words += " --prune soft_filter --json"
    result = json.loads(subprocess.check_output(TORCHRUN + words.split(), timeout=400))
    assert result["seed"] > 0
    assert list(Path("runs").iterdir()) == [Path(result["out"])]
