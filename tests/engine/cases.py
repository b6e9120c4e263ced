import itertools

import torch

from tests.helpers import relative_error
from tests.nets import random_model


@torch.no_grad()
def live_model(number):
    """A random model whose zeros have left a path: each image gets a clearly different answer.

    Otherwise shrinking leaves a constant, and no kernel is tested.
    """
    for seed in itertools.count(1000 * number):
        model, images = random_model(seed)
        outputs = model(images)
        if relative_error(outputs.roll(1, 0), outputs) > 0.02:
            return model, images
