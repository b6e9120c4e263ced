"""The datasets known by name."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from prunery.data.arrays import read_npz
from prunery_runtime.errors import PruneryError

SAMPLE = "fashion-sample"
# torchvision's class, and what it needs to find in ~/data.
_TORCHVISION = {
    "cifar10": ("CIFAR10", "cifar-10-python.tar.gz"),
    "cifar100": ("CIFAR100", "cifar-100-python.tar.gz"),
    "svhn": ("SVHN", "train_32x32.mat and test_32x32.mat"),
    "stl10": ("STL10", "stl10_binary.tar.gz"),
}
ARRAY_NAMES = (*_TORCHVISION, SAMPLE)
NAMES = (*ARRAY_NAMES, "imagenet")


def data_root() -> Path:
    return Path.home() / "data"


def imagenet_folder() -> Path:
    folder = data_root() / "imagenet"
    if not folder.is_dir():
        raise PruneryError(
            f"ImageNet cannot be downloaded. Put train/CLASS/*.JPEG and val/CLASS/*.JPEG in "
            f"{folder}, or give --dataset the folder that holds them."
        )
    return folder


def named_arrays(name: str) -> dict[str, np.ndarray]:
    if name == SAMPLE:
        return read_npz(Path(__file__).with_name("fashion_sample.npz"))
    arrays = {}
    for part in ("train", "test"):
        with _download_lock(name):
            dataset = _torchvision_split(name, part)
        arrays[f"x_{part}"] = dataset.data
        arrays[f"y_{part}"] = np.array(dataset.targets if "cifar" in name else dataset.labels)
    if hasattr(dataset, "classes"):
        arrays["classes"] = np.array(dataset.classes)
    return arrays


def _download_lock(name: str) -> contextlib.AbstractContextManager[Any]:
    """Parallel runs wait for the first one's download. A read-only home needs no lock."""
    # It comes with torch, which the other datasets do without.
    import filelock

    try:
        locks = Path.home() / ".cache" / "prunery"
        locks.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(locks / f"{name}.lock").acquire()
    except (OSError, NotImplementedError):
        return contextlib.nullcontext()


def _torchvision_split(name: str, part: str) -> Any:
    from torchvision import datasets

    class_name, files = _TORCHVISION[name]
    loader = getattr(datasets, class_name)
    which = {"train": part == "train"} if "cifar" in name else {"split": part}
    try:
        return loader(data_root(), download=True, **which)
    except (OSError, RuntimeError) as error:
        url = loader.split_list[part][0] if name == "svhn" else loader.url
        raise PruneryError(
            f"{name} could not be downloaded ({error}). Put {files} in {data_root()} "
            f"(see {url}), or give --dataset an .npz or an image folder."
        ) from None
