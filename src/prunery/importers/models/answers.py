"""What a model answers on a few images."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from prunery.importers.models.outputs import Watch, find_scores
from prunery.importers.models.surgery import evaluating
from prunery_runtime.errors import PruneryError

_MOST_IMAGES = 4


def probe_images(example: Tensor) -> Tensor:
    """The example's first images, if they are not blank, and seeded noise of both usual ranges."""
    example = torch.as_tensor(example)[:_MOST_IMAGES].detach().cpu().float()
    shape, generator = (1, *example.shape[1:]), torch.Generator().manual_seed(0)
    noise = [draw(shape, generator=generator) for draw in (torch.randn, torch.rand, torch.randn)]
    return torch.cat([*(image[None] for image in example if image.any()), *noise]).contiguous()


@contextmanager
def running(model: nn.Module, shape: object) -> Iterator[None]:
    """Eval mode, uncompiled, with the generator left as it was and failures put plainly."""
    with evaluating(model), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        except PruneryError:
            raise
        except Exception as error:  # The user's own code may raise anything.
            raise PruneryError(f"The model fails on images of shape {shape}: {error}") from error


def answers(model: nn.Module, images: Tensor, classes: int | None = None) -> Tensor:
    """The model's scores, one row for each image."""
    like = next((each for each in model.parameters() if each.is_floating_point()), images)
    with (
        running(model, list(images.shape[1:])),
        torch.no_grad(),
        # On a GPU, cuDNN would otherwise round to ten bits.
        torch.backends.cudnn.flags(enabled=False) if like.is_cuda else nullcontext(),
        Watch(),
    ):
        output = model(images.to(like.device, like.dtype, copy=True))
        return find_scores(output, classes).reshape(len(images), -1).cpu().double()
