"""The pretrained nets and picture sizes that `fit` starts from."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from prunery.importers.models.build import pretrained_state
from prunery.importers.models.weights import State
from prunery.terminal import say
from prunery_runtime.errors import PruneryError, name_some

SIDES: tuple[int, ...] = (64, 96, 128, 160, 192, 224)


class Net(NamedTuple):
    """The figures are against the baseline at one size of picture: the time of a training step,
    and the loss that is to be expected before any photo has been seen."""

    label: str
    step_time: float
    loss: float
    # The first stages, which hold few weights and take much of the time, stay as they are.
    frozen_stages: int = 2
    # A narrow net has less to spare.
    frailty: float = 1.0


BASELINE_ARCH = "timm:mobilenetv3_small_100.lamb_in1k"
SMALL_ARCH = "headless:mobilenetv3_small_100.lamb_in1k"
# All are under Apache-2.0. On new classes, their heads' hidden layers add bytes and no accuracy.
NETS = {
    BASELINE_ARCH: Net("baseline", 1.0, 1.0),
    "headless:mobilenetv3_small_050.lamb_in1k": Net("v3-tiny", 0.55, 1.4, frailty=2.5),
    SMALL_ARCH: Net("v3-small", 0.75, 1.0),
    "headless:mobilenetv4_conv_small.e2400_r224_in1k": Net("v4-small", 1.3, 0.95, 1),
    "headless:mobilenetv3_large_100.ra_in1k": Net("v3-large", 1.9, 0.87),
}


class Start(NamedTuple):
    arch: str
    side: int

    @property
    def name(self) -> str:
        return f"{NETS[self.arch].label}-{self.side}"

    @property
    def pixels(self) -> float:
        """Against the baseline."""
        return (self.side / BASELINE.side) ** 2

    @property
    def step_time(self) -> float:
        # A step also has work that is the same at any size.
        return NETS[self.arch].step_time * (0.15 + 0.85 * self.pixels)

    @property
    def prior_loss(self) -> float:
        return NETS[self.arch].loss * self.pixels**-0.3

    def loss_from_cutting(self, time_kept: float, bytes_kept: float) -> float:
        """The factor to expect on the loss. Weights are far easier to spare than time is."""
        of_time, of_bytes = (math.log(min(1, kept)) ** 2 for kept in (time_kept, bytes_kept))
        return 1 + NETS[self.arch].frailty * max(0.3 * of_time, 0.025 * of_bytes)


BASELINE = Start(BASELINE_ARCH, 128)


def archs_named(words: str) -> list[str]:
    """Those that --arch leaves."""
    every = [arch for arch in NETS if arch != BASELINE_ARCH]
    chosen: dict[str, None] = {}
    for word in (each.strip().removeprefix("timm:") for each in words.lower().split(",")):
        if not (found := [arch for arch in every if word in arch or word in NETS[arch].label]):
            names = name_some(arch.partition(":")[2] for arch in every)
            raise PruneryError(
                f"`fit` has no net like {word!r}. It has {names}. `prunery prune` takes any other."
            )
        chosen |= dict.fromkeys(found)
    return list(chosen)


def fetch_weights(archs: Iterable[str]) -> dict[str, State]:
    """The baseline's, and those of the `archs` that are cached or can be downloaded."""
    needed, states, lacking = [BASELINE_ARCH, SMALL_ARCH], {}, []
    for arch in dict.fromkeys([*needed, *archs]):
        try:
            states[arch] = pretrained_state(arch, None)
        except PruneryError:
            lacking.append(arch)
    commands = dict.fromkeys(f"hf download timm/{arch.partition(':')[2]}" for arch in lacking)
    cure = f"With a network, run `{' && '.join(commands)}`, and bring Hugging Face's cache here."
    if {*needed} & {*lacking} or not states.keys() & {*archs}:
        raise PruneryError(f"The pretrained nets are not cached, and cannot be downloaded. {cure}")
    if lacking:
        say(f"Some nets are not cached and cannot be downloaded, so they are left out. {cure}")
    return states
