import torch
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as reference

from prunery.data import simclr
from prunery.data.augment import crop_and_flip, cutout


def test_each_image_gets_its_own_crop_and_flip():
    image = torch.randint(1, 256, (3, 32, 32), dtype=torch.uint8)
    padded = F.pad(image, (4, 4, 4, 4))
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    possible = {each.numpy().tobytes() for crop in crops for each in (crop, crop.flip(2))}
    assert {
        each.numpy().tobytes() for each in crop_and_flip(image.expand(3000, -1, -1, -1))
    } == possible


def test_cutout_holes_are_centred_anywhere_and_clipped():
    holes = cutout(torch.ones(2000, 2, 12, 12), 1, 6) == 0
    assert torch.equal(holes[:, 0], holes[:, 1])
    spans = {tuple(hole.any(1).nonzero()[[0, -1], 0].tolist()) for hole in holes[:, 0]}
    assert spans == {(max(0, centre - 3), min(11, centre + 2)) for centre in range(12)}


def test_colour_operations_agree_with_torchvision():
    images = torch.rand(4, 3, 9, 7)
    for turns in (-0.2, 0.07):
        torch.testing.assert_close(
            simclr.shift_hue(images, torch.tensor(turns)), reference.adjust_hue(images, turns)
        )
    torch.testing.assert_close(simclr.grey(images), reference.rgb_to_grayscale(images))
    torch.testing.assert_close(
        simclr.blur(images, torch.tensor(0.8)), reference.gaussian_blur(images, [3, 3], [0.8, 0.8])
    )


def test_simclr_draws_for_each_image():
    views = simclr.simclr_view(torch.rand(1, 3, 8, 8).expand(1000, -1, -1, -1))
    assert len(views.flatten(1).unique(dim=0)) == 1000
    assert 0.16 < (views[:, 0] == views[:, 1]).flatten(1).all(1).float().mean() < 0.25
    assert 0 <= views.min() <= views.max() <= 1 + 1e-6
