"""What a recipe builds its phases from."""

from dataclasses import dataclass

from torch import nn

from prunery.train.feed import Feed


@dataclass(frozen=True)
class Context:
    """`model` trains. `dense` and `pretrained` are other modules, which never change."""

    model: nn.Module
    feed: Feed
    dense: nn.Module
    pretrained: nn.Module | None = None
    dense_at_chance: bool = False
