"""Datasets held as arrays, and the `.npz` files that they come in."""

import warnings
import zipfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from prunery.data.history import PARTS
from prunery.data.names import class_name, label_faults, part_named, words
from prunery.data.selection import Selection, Source, image_hash
from prunery_runtime.errors import PruneryError, PruneryWarning, name_some
from prunery_runtime.images.preprocess import ImageShape, Preprocess

MAX_BYTES = 16 << 30
MAX_CLASSES = 100_000
_PLAIN_NAMES = {"x_train", "y_train", "x_test", "y_test"}
_ROLE_WORDS = {
    "classes": {"classes", "names"},
    "y": {"y", "label", "labels", "target", "targets"},
    "x": {"x", "image", "images", "img", "imgs", "data"},
}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise PruneryError(f"{path} is not an .npz archive, or was cut short.")
    try:
        with np.load(path) as archive:
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise ValueError("it unpacks to over 16 GiB, the limit; use an image folder")
            names = _roles(archive.files)
            arrays = {role: np.asarray(archive[name]) for role, name in names.items()}
            unread = [name for name in archive.files if name not in names.values()]
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error)
        cause = "it holds Python objects; save plain arrays" if pickled else error
        raise PruneryError(f"{path} cannot be used as a dataset: {cause}.") from None
    if unread:
        warnings.warn(f"In {path}, these are not read: {name_some(unread)}.", PruneryWarning, 1)
    return arrays


def _roles(names: Collection[str]) -> dict[str, str]:
    """The file's own name for x_train, y_train and so on."""
    # Whatever else lies beside the plain names must not change the split of a run that resumes.
    if {*names} >= _PLAIN_NAMES:
        return {name: name for name in {*_PLAIN_NAMES, "x_val", "y_val", "classes"} & {*names}}
    found: dict[str, str] = {}
    for name in names:
        if role := next((r for r, own in _ROLE_WORDS.items() if own & {*words(name)}), None):
            role += "" if role == "classes" else f"_{part_named(name) or 'train'}"
            if found.setdefault(role, name) != name:
                raise ValueError(f"{found[role]} and {name} may both be {role}; call one that")
    if missing := [role for role in ("x_train", "y_train") if role not in found]:
        raise ValueError(f"it lacks {name_some(missing)}, and has {name_some(names)}")
    return found


def array_source(
    arrays: Mapping[str, np.ndarray],
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess,
    known: Collection[str] = (),
) -> Source:
    parts = [part for part in PARTS if f"x_{part}" in arrays]
    arrays = _numbered(arrays, known)
    images = {part: _channels_last(f"x_{part}", arrays[f"x_{part}"]) for part in parts}
    labels = {part: _labels(part, arrays, len(images[part])) for part in parts}
    height, width, own_channels = images["train"].shape[1:]
    for part in parts:
        if images[part].shape[1:] != images["train"].shape[1:]:
            raise PruneryError(
                f"The images of x_{part} are {arrays[f'x_{part}'].shape[1:]}, "
                f"but those of x_train are {arrays['x_train'].shape[1:]}."
            )
    classes = _classes(arrays.get("classes"), max(int(each.max()) for each in labels.values()))
    height, width = size or (height, width)
    shape = (channels or own_channels, height, width)
    splits = {part: _split(images[part], labels[part], shape, preprocess) for part in parts}
    return Source(splits["train"], splits.get("val"), splits.get("test"), classes, shape)


def _numbered(arrays: Mapping[str, np.ndarray], known: Collection[str]) -> Mapping[str, np.ndarray]:
    """Labels that are names become places in `classes`, which are sorted if the file has none."""
    texts = {n: each for n, each in arrays.items() if n[:2] == "y_" and each.dtype.kind in "SU"}
    if not texts:
        return arrays
    found = {name: _names(name, each) for name, each in texts.items()}
    seen = sorted(set().union(*found.values()))
    listed = _names("classes", arrays["classes"]) if "classes" in arrays else []
    faults, classes = label_faults(seen, {*listed, *known}), listed or seen
    for name, labels in sorted(found.items()):
        if bad := [row for row, label in enumerate(labels) if label in faults]:
            raise PruneryError(f"Row {bad[0]} of {name} {faults[labels[bad[0]]]}. Mend or drop it.")
    place = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in seen if name not in place]:
        raise PruneryError(f"`classes` lacks the labels {name_some(unknown)}.")
    numbers = {name: np.array([place[label] for label in each]) for name, each in found.items()}
    return {**arrays, **numbers, "classes": np.array(classes)}


def _channels_last(name: str, images: np.ndarray) -> np.ndarray:
    if images.ndim not in (3, 4) or images.size == 0:
        raise PruneryError(f"{name} has shape {images.shape}. It must hold images, NHWC or NHW.")
    if images.dtype != np.uint8:
        numeric = images.dtype.kind in "iuf"
        if images.dtype.kind == "f" and images.min() >= 0 and 0 < images.max() <= 1:
            images = (images * 255).round()
        if not numeric or images.min() < 0 or not 1 < images.max() <= 255 or (images % 1).any():
            span = f", from {images.min():.3g} to {images.max():.3g}" if numeric else ""
            raise PruneryError(
                f"{name} is {images.dtype}{span}. Save the pixels as uint8, from 0 to 255."
            )
        images = images.astype(np.uint8)
    if images.ndim == 3:
        return images[..., None]
    first, last = (images.shape[axis] in (1, 3) for axis in (1, 3))
    if first == last:
        raise PruneryError(
            f"{name} has shape {images.shape}, so its channel axis is unclear: "
            "either the second or the last axis must have length 1 or 3."
        )
    return images if last else images.transpose(0, 2, 3, 1)


def _labels(part: str, arrays: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    name = f"y_{part}"
    if name not in arrays:
        raise PruneryError(f"The dataset has x_{part} but no {name}.")
    labels = arrays[name]
    rows = labels.ndim == 2 and len(labels) == count and labels.shape[1] > 1
    if rows and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape not in ((count,), (count, 1), (1, count)):
        raise PruneryError(
            f"{name} has shape {labels.shape}. It must hold one class "
            f"for each of the {count} images of x_{part}."
        )
    if labels.dtype.kind not in "biuf" or (labels % 1 != 0).any():
        raise PruneryError(f"{name} must hold whole class numbers, or names.")
    if labels.min() < 0 or labels.max() >= MAX_CLASSES:
        raise PruneryError(
            f"{name} runs from {labels.min()} to {labels.max()}. "
            f"Class numbers start at 0 and stay below {MAX_CLASSES:,}."
        )
    return labels.reshape(-1).astype(np.int64)


def _classes(names: np.ndarray | None, largest_label: int) -> tuple[str, ...]:
    if names is None:
        return tuple(map(str, range(largest_label + 1)))
    classes = tuple(_names("classes", names))
    if largest_label >= len(classes):
        raise PruneryError(f"The labels reach {largest_label}, but `classes` has {len(classes)}.")
    if len(set(map(class_name, classes))) != len(classes):
        raise PruneryError("`classes` names a class twice.")
    return classes


def _names(array: str, names: np.ndarray) -> list[str]:
    try:
        return [n.decode() if isinstance(n, bytes) else str(n) for n in names.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise PruneryError(
            f"`{array}` holds bytes that are not UTF-8, such as {error.object[:40]!r}. "
            f"Save the names as text: np.char.decode({array}, their_encoding)."
        ) from None


def _split(
    images: np.ndarray, labels: np.ndarray, shape: ImageShape, preprocess: Preprocess
) -> Selection:
    hashes = [*map(image_hash, images)]
    if images.shape[1:] == (*shape[1:], shape[0]) and preprocess.resize is None:
        images = images.copy()
        pixels = images.transpose(0, 3, 1, 2)
        return Selection.whole(pixels, labels, originals=images.__getitem__, hashes=hashes)

    def read(rows: list[int]) -> np.ndarray:
        return np.stack([preprocess.fit(images[r], shape) for r in rows])

    return Selection.whole(read, labels, originals=images.__getitem__, hashes=hashes)
