"""Users' own torch Datasets and DataLoaders."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from prunery.data import pipelines
from prunery.data.classes import relabel
from prunery.data.declared_classes import declared_names
from prunery.data.folders import PHOTO_SIZE
from prunery.data.selection import Originals, Source, image_hash
from prunery.data.split import Split
from prunery_runtime.errors import PruneryError, name_some
from prunery_runtime.images.preprocess import ImageShape, Preprocess

_ITEM_KEYS = (("image", "img", "pixel_values", "x"), ("label", "labels", "target", "y"))
_READ_TWICE = 32
_EACH_ONCE = (
    "The WeightedRandomSampler does more than even out the classes, which prunery cannot repeat. "
    "Each image counts once."
)


def torch_source(
    parts: dict[str, Any],
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess | None,
) -> Source:
    """Float images count as ready for the model; PIL and uint8 images count as pixels."""
    datasets = {part: _indexable(given) for part, given in parts.items()}
    first = _pair(datasets["train"][0])[0]
    if isinstance(first, Image.Image):
        own = (first.height, first.width) if max(first.size) <= PHOTO_SIZE else (PHOTO_SIZE,) * 2
        height, width = size or own
        shape = (channels or (1 if first.mode == "L" else 3), height, width)
    else:
        shape = (int(first.shape[0]), int(first.shape[1]), int(first.shape[2]))
        if size not in (None, shape[1:]):
            raise PruneryError("--image-size cannot resize tensors. Resize them in the Dataset.")
    scans = {part: _scan(dataset, shape) for part, dataset in datasets.items()}
    normalised_by, known = None, True
    if isinstance(first, Tensor) and first.is_floating_point():
        normalised_by = preprocess or pipelines.declared_normalisation(parts["train"])
        if normalised_by is None:
            _, low, high = scans["train"]
            known = low >= 0 and high <= 1
            span = max(high - low, 1e-6)
            normalised_by = Preprocess() if known else Preprocess((-low / span,), (1 / span,))
        normalised_by.check_channels(shape[0])
    splits = {
        part: _split(dataset, scans[part][0], shape, normalised_by, preprocess or Preprocess())
        for part, dataset in datasets.items()
    }
    count = 1 + max(int(split.labels.max()) for split in splits.values())
    classes, names = _classes(parts["train"], count)
    for part, split in splits.items():
        # An ImageFolder numbers only the classes that it has, so one that lacks any is shifted.
        mapped = declared_names(parts[part], ["class_to_idx"])
        if part != "train" and {*mapped} & {*names} and len(mapped) > split.labels.max():
            splits[part] = relabel(split, mapped, names)
    scored = next(part for part in ("test", "val", "train") if part in parts)
    resizing = pipelines.resizing(parts[scored], splits[scored], shape) if known else {}
    weighted = _is_weighted(parts["train"])
    balanced = weighted and _evens_out(parts["train"].sampler.weights, splits["train"].labels)
    return Source(
        splits["train"],
        splits.get("val"),
        splits.get("test"),
        classes,
        shape,
        normalised_by,
        known,
        repeatable=False,
        resizing=resizing,
        names=names,
        notes=(_EACH_ONCE,) if weighted and not balanced else (),
        balanced=balanced,
    )


def _classes(dataset: Any, count: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A Source's `classes` and `names`."""
    names, listed = declared_names(dataset), pipelines.inherited(dataset, "classes")
    if len(names) >= count and isinstance(listed, Iterable) and tuple(map(str, listed)) == names:
        return names, names
    # A wrapper that uses fewer numbers than there are names may have numbered the classes anew.
    return tuple(map(str, range(count))), names if len({*names}) == len(names) == count else ()


def _is_weighted(given: Any) -> bool:
    return (
        isinstance(given, torch_data.DataLoader)
        and isinstance(given.sampler, torch_data.WeightedRandomSampler)
        and given.collate_fn is torch_data.default_collate
    )


def _evens_out(weights: Tensor, labels: Tensor) -> bool:
    """Weights may come from the counts of a larger set, so they need only be near."""
    shares = weights[weights != 0] * labels.bincount()[labels]
    return bool(shares.max() <= 1.25 * shares.min())


def _indexable(given: Any) -> Any:
    if isinstance(given, torch_data.DataLoader):
        dataset, sampler = given.dataset, given.sampler
        plain = given.collate_fn is torch_data.default_collate and given.batch_size is not None
        if plain and isinstance(sampler, torch_data.SubsetRandomSampler):
            given = torch_data.Subset(dataset, sampler.indices)
        elif _is_weighted(given):
            # One pass would repeat some images and miss others.
            given = torch_data.Subset(dataset, vars(sampler)["weights"].nonzero()[:, 0].tolist())
        elif plain and isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler):
            given = dataset
        else:
            # Only the loader knows which images it means, so take one pass of it.
            given = [pair for batch in given for pair in zip(*_fields(batch), strict=True)]
    elif isinstance(given, torch_data.IterableDataset):
        given = list(given)
    if not hasattr(given, "__len__") or not hasattr(given, "__getitem__") or len(given) == 0:
        raise PruneryError("The data must be a path, a name, or a non-empty Dataset or DataLoader.")
    return given


def _fields(item: Any) -> tuple[Any, Any]:
    """The image and the label, of an item or a batch."""
    if not isinstance(item, Mapping):
        return item[0], item[1]
    keys = [
        next((key for key in (*usual, n) if key in item), None)
        for n, usual in enumerate(_ITEM_KEYS)
    ]
    if None in keys:
        raise PruneryError(f"Each item needs an `image` and a `label`, and has {name_some(item)}.")
    return item[keys[0]], item[keys[1]]


def _class_number(label: Any) -> int:
    if not isinstance(label, str) and (row := torch.as_tensor(label).flatten()).numel() > 1:
        if row.count_nonzero() != 1 or row.sum() != 1:
            raise ValueError(label)
        return int(row.nonzero())
    if float(label) % 1:
        raise ValueError(label)
    return int(label)


def _pair(item: Any) -> tuple[Image.Image | Tensor, int]:
    try:
        image, given = _fields(item)
        label = _class_number(given)
        if isinstance(image, Image.Image):
            return image, label
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and _is_hwc(image.shape):
            return Image.fromarray(image), label
        image = torch.as_tensor(image).detach().cpu()
    except PruneryError:
        raise
    except (TypeError, KeyError, IndexError, ValueError, RuntimeError):
        raise PruneryError(
            "Each item of the dataset must be (image, class number). Give images without labels "
            "as a folder."
        ) from None
    image = image[None] if image.ndim == 2 else image
    if image.ndim != 3 or not (image.is_floating_point() or image.dtype == torch.uint8):
        raise PruneryError(f"Images must be CHW, float or uint8, not {image.dtype} {image.shape}.")
    return image, label


def _is_hwc(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] == 3 and shape[0] > 4


def _scan(dataset: Any, shape: ImageShape) -> tuple[list[int], float, float]:
    """Every label, and the range of the tensors' values."""
    labels, low, high = [], np.inf, -np.inf
    for row in range(len(dataset)):
        image, label = _pair(dataset[row])
        if label < 0:
            raise PruneryError(f"Item {row} has the label {label}. Class numbers start at 0.")
        if isinstance(image, Tensor):
            if image.shape != shape:
                raise PruneryError(f"Item {row} is {tuple(image.shape)}, but the first is {shape}.")
            low, high = min(low, float(image.min())), max(high, float(image.max()))
        labels.append(label)
    return labels, low, high


def _split(
    dataset: Any,
    labels: list[int],
    shape: ImageShape,
    normalised_by: Preprocess | None,
    preprocess: Preprocess,
) -> Split:
    def pixels(row: int) -> Tensor:
        image = _pair(dataset[row])[0]
        return (
            image if isinstance(image, Tensor) else torch.from_numpy(preprocess.fit(image, shape))
        )

    def read(rows: list[int]) -> Tensor:
        images = torch.stack([pixels(row) for row in rows])
        if normalised_by is None:
            return images
        mean, std = (
            torch.tensor(v)[:, None, None] for v in (normalised_by.mean, normalised_by.std)
        )
        return images.float() * std + mean

    originals = pipelines.originals(dataset)
    return Split.whole(read, labels, originals=originals, hashes=_hashes(dataset, originals))


def _hashes(dataset: Any, originals: Originals | None) -> list[str] | None:
    """None if the Dataset changes its images at random, and shows no others."""

    def item(row: int) -> Image.Image | Tensor:
        image = _pair(dataset[row])[0]
        return image.float() if isinstance(image, Tensor) else image

    image = originals or item
    with torch.random.fork_rng(devices=[]):
        hashes = [image_hash(image(row)) for row in range(len(dataset))]
        again = np.linspace(0, len(hashes) - 1, _READ_TWICE, dtype=int).tolist()
        return hashes if all(image_hash(image(row)) == hashes[row] for row in again) else None
