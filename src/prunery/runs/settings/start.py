"""What a run's defaults depend on, once its model and data have been read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Start:
    # Whether the weights have been trained, on any task, and whether on the run's own.
    learnt: bool = False
    trained: bool = False
    has_attention: bool = False
    has_depthwise: bool = False
    has_batch_norm: bool = True
    # A transformer's, if it is small enough to leave whole.
    patch_embedding: str | None = None
    train_images: int | None = None

    @property
    def prunes_well_with_sgd(self) -> bool:
        """Others hold layers whose gradients differ too much in size for one rate."""
        return self.has_batch_norm and not (self.has_attention or self.has_depthwise)
