"""Running a sweep on a Ray cluster whose nodes share the sweep's folder."""

import logging
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prunery.extras import import_extra
from prunery.papers.sweeps.execute import Outcomes, attempt
from prunery.papers.sweeps.grid import Manifest
from prunery.papers.sweeps.plan import Run
from prunery_runtime.errors import PruneryError, RunBusyError

_RETRIES_AFTER_A_LOST_NODE = 5
_SECONDS_TO_OUTWAIT_A_DYING_WORKER = 300


def on_ray(
    runs: Sequence[Run], out: Path, *, address: str, runs_per_gpu: int, cpus_per_run: int
) -> Outcomes:
    ray = _connect(address)
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if 0 < max(node.get("CPU", 0) for node in nodes) < cpus_per_run:
            raise PruneryError(f"No node of the cluster has {cpus_per_run} CPUs (--cpus-per-run).")
        has_gpus = any(node.get("GPU") for node in nodes)
        # A worker that is used again keeps its state, its GPU memory and its first card.
        task = ray.remote(
            num_cpus=cpus_per_run, max_retries=_RETRIES_AFTER_A_LOST_NODE, max_calls=1
        )(_work)
        waiting = list(runs)
        running: dict[Any, Run] = {}
        while waiting or running:
            unfinished = {run.key for run in (*waiting, *running.values())}
            for run in [run for run in waiting if run.dense not in unfinished]:
                gpus = 1 / runs_per_gpu if has_gpus and run.request.device != "cpu" else 0
                running[task.options(num_gpus=gpus).remote(run, out)] = run
                waiting.remove(run)
            (done,), _ = ray.wait(list(running))
            try:
                failure = ray.get(done)
            except ray.exceptions.RayError as error:
                failure = str(error).strip().splitlines()[-1]
            yield running.pop(done), failure
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "--ray")
    try:
        ray.init(address, log_to_driver=False, include_dashboard=False, logging_level=logging.ERROR)
    except ConnectionError:
        raise PruneryError(
            f"There is no Ray cluster at {address}. Start one with `ray start --head`, "
            "or use --ray local."
        ) from None
    return ray


def _work(run: Run, out: Path) -> str | None:
    if not Manifest(out).path.exists():
        return f"its node cannot see {out}, which every node must share"
    deadline = time.monotonic() + _SECONDS_TO_OUTWAIT_A_DYING_WORKER
    while True:
        try:
            return attempt(run, out)
        except RunBusyError as error:
            # A worker can outlive its node for a moment, and still hold the run's lock.
            if time.monotonic() > deadline:
                return str(error)
            time.sleep(2)
