"""Training as the papers' code does it: a DataLoader, per-image transforms and an eager loop."""

import copy
from collections.abc import Callable, Iterator

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from prunery import contrastive_loss
from prunery.data.dataset import Data
from prunery.importers.models.surgery import logits_and_features
from prunery.pruning import CubicSchedule, GradualPruner
from prunery.train.hardware import Hardware, has_bf16
from prunery.train.phase import Phase

LOADER_WORKERS = 2


class Pictures(Dataset):
    def __init__(self, data: Data, views: int) -> None:
        self.pixels = data.train.images(torch.arange(len(data.train))).permute(0, 2, 3, 1).numpy()
        self.labels, self.views, side = data.train.labels, max(1, views), data.shape[1]
        steps = [transforms.RandomCrop(side, padding=4), transforms.RandomHorizontalFlip()]
        if views:
            steps = [
                transforms.RandomResizedCrop(side, (0.2, 1)),
                transforms.RandomHorizontalFlip(),
                transforms.RandomApply([transforms.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
                transforms.RandomGrayscale(0.2),
                transforms.GaussianBlur(3),
            ]
        normalise = transforms.Normalize(data.preprocess.mean, data.preprocess.std)
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[list[Tensor], Tensor]:
        picture = Image.fromarray(self.pixels[index])
        return [self.transform(picture) for _ in range(self.views)], self.labels[index]


def bacp_loss(model: nn.Module, example: Tensor) -> tuple[Callable[..., Tensor], nn.Module]:
    """Four frozen networks, as in every epoch after the second; and the student's head."""
    frozen = [copy.deepcopy(model).eval() for _ in range(4)]
    width = logits_and_features(frozen[0], example)[1].shape[1]
    head, frozen_head = (nn.Linear(width, 128).to(example.device) for _ in range(2))

    def loss(views: list[Tensor], labels: Tensor) -> Tensor:
        logits, features = logits_and_features(model, views[0])
        student = functional.normalize(head(features).float())
        with torch.no_grad():
            anchors = [frozen_head(logits_and_features(net, views[1])[1]) for net in frozen]
        pulls = [
            contrastive_loss(student, functional.normalize(a.float()), labels) for a in anchors
        ]
        snapshots = (pulls[2] + pulls[3]) / 2
        return (pulls[0] + pulls[1] + snapshots + functional.cross_entropy(logits, labels)) / 4

    return loss, head


def train(
    model: nn.Module,
    data: Data,
    phase: Phase,
    batch_size: int,
    hardware: Hardware,
    sparsity: float | None,
) -> Iterator[None]:
    """Yields after each epoch. With a sparsity it is BaCP, in bf16 where the hardware has it."""
    device, how = hardware.device, phase.optimisation
    pictures = Pictures(data, phase.augmentation.simclr_views)
    loader = DataLoader(
        pictures,
        batch_size,
        True,
        num_workers=LOADER_WORKERS,
        drop_last=True,
        pin_memory=device.type == "cuda",
    )
    steps, parameters = phase.epochs * len(loader), list(model.parameters())

    def loss_of(views: list[Tensor], labels: Tensor) -> Tensor:
        return functional.cross_entropy(model(views[0]), labels)

    if sparsity:
        loss_of, head = bacp_loss(model, torch.zeros(1, *data.shape, device=device))
        pruner = GradualPruner(model, CubicSchedule(sparsity, steps))
        parameters += head.parameters()
    optimizer = torch.optim.SGD(parameters, how.lr, how.momentum, weight_decay=how.decay)
    for epoch in range(phase.epochs):
        model.train()
        for step, (views, labels) in enumerate(loader, epoch * len(loader)):
            optimizer.param_groups[0]["lr"] = how.rate_at(step, steps)
            with torch.autocast(device.type, torch.bfloat16, bool(sparsity) and has_bf16(device)):
                loss = loss_of([view.to(device) for view in views], labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            if how.clip:
                nn.utils.clip_grad_norm_(parameters, how.clip)
            optimizer.step()
            if sparsity:
                pruner.after_step()
            loss.item()  # Both papers read the loss back at every step, for their logs.
        yield
