"""The seam between the loop and any pruning method."""

from typing import Any

from torch import Tensor


class Pruner:
    """Call `before_step` and `after_step` around `optimizer.step()`. This base prunes nothing.

    Outside that pair the model holds ordinary weights with zeros in them, so it can be
    copied, saved or evaluated at any time. Move the model to its device first.
    """

    def before_step(self) -> None:
        """Act on the gradients. Device work only, so that a CUDA graph can hold it."""

    def after_step(self) -> None:
        self.enforce()
        self.advance()

    def enforce(self) -> None:
        """Put the zeros back. Device work only, so that a CUDA graph can hold it."""

    def advance(self) -> None:
        """Count the step, and choose new masks if it is time. Masks change in place."""

    def end_epoch(self, completed: int) -> None:
        """Act after `completed` epochs, before validation."""

    @property
    def at_target(self) -> bool:
        """Whether the model is now as sparse as it is meant to end."""
        return True

    @property
    def has_just_cut(self) -> bool:
        """Whether the last step ended on a cut so deep that the loss may leap."""
        return False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the pruner. The model's own state dict is loaded separately."""


class MaskPruner(Pruner):
    """`masks` says what is kept: single weights, or whole rows."""

    masks: dict[str, Tensor]

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self.masks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, mask in self.masks.items():
            mask.copy_(state["masks"][name])
