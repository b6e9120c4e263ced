"""From a dataset's name or path to the images that it has."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from prunery.data import built_in
from prunery.data.arrays import array_source, read_npz
from prunery.data.folders import PHOTO_SIZE, folder_source
from prunery.data.names import class_name
from prunery.data.photo_store import PhotoStore
from prunery.data.selection import Source
from prunery.data.tree import TABLE_SUFFIXES
from prunery_runtime.errors import PruneryError, suggestion
from prunery_runtime.images.preprocess import Preprocess
from prunery_runtime.paths import user_path

_NOT_DATASETS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save it as CSV UTF-8."),
    **dict.fromkeys((".tar", ".tgz", ".gz"), "Unpack it, and give the folder."),
}


def open_source(
    name: str | Path,
    channels: int | None,
    size: tuple[int, int] | None,
    preprocess: Preprocess | None = None,
    classes: Iterable[str] = (),
    *,
    needs_labels: bool = True,
    store: PhotoStore | None = None,
) -> Source:
    """`preprocess` says how pictures are fitted; the model's `classes` settle unclear folders."""
    path, preprocess = user_path(name), preprocess or Preprocess()
    known = set(map(class_name, classes))
    if str(name) in built_in.ARRAY_NAMES:
        source = array_source(built_in.named_arrays(str(name)), channels, size, preprocess)
        return replace(source, by_position=True)
    if str(name) == "imagenet":
        path, size = built_in.imagenet_folder(), size or (PHOTO_SIZE, PHOTO_SIZE)
        source = folder_source(path, channels, size, preprocess, known, check=False)
        return replace(source, by_position=True)
    check_dataset_name(name)
    if path.is_dir() or path.suffix.lower() in TABLE_SUFFIXES:
        return folder_source(
            path.resolve(),
            channels,
            size,
            preprocess,
            known,
            needs_labels=needs_labels,
            store=store,
        )
    if path.suffix.lower() in _NOT_DATASETS:
        raise PruneryError(f"{path} cannot be read as it is. {_NOT_DATASETS[path.suffix.lower()]}")
    return array_source(read_npz(path), channels, size, preprocess, known)


def check_dataset_name(name: str | Path) -> None:
    path = user_path(name)
    if str(name) in built_in.NAMES or path.exists():
        return
    beside = [str(each) for each in path.parent.glob("*")]
    raise PruneryError(
        f"There is no dataset {str(name)!r}: it is not a file, a folder, or one of "
        f"{', '.join(built_in.NAMES)}.{suggestion(str(name), [*built_in.NAMES, *beside])}"
    )
