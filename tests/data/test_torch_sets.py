import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from prunery import PruneryError
from prunery.data.dataset import open_parts, prepare


class Pets(Dataset):
    """Every pixel of an image is its row number, and odd rows are of class 1."""

    def __init__(self, item=lambda image, label: (image, label), **attributes):
        vars(self).update(attributes, item=item)

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return self.item(torch.full((3, 4, 4), row, dtype=torch.uint8), row % 2)


def load(dataset, **options):
    return prepare(open_parts({"train": dataset}, None, None, None), **options)


@pytest.mark.parametrize(
    "attributes",
    [
        {"classes": {"cat": 1, "dog": 0}},
        {"classes": {1: "cat", 0: "dog"}},
        {"classes": 2, "class_names": ["dog", "cat"]},
        {"class_to_idx": {"cat": 1, "dog": 0}},
        {"subset": Subset(Pets(classes=["dog", "cat"]), [0])},
    ],
)
def test_class_names_wherever_a_dataset_keeps_them(attributes):
    named, bare = (load(each + each) for each in (Pets(**attributes), Pets()))
    assert (named.classes, bare.classes) == (("dog", "cat"), ("0", "1"))
    assert named.digest == bare.digest
    turned = load(Pets(**attributes), classes=("cat", "dog"))
    assert torch.equal(turned.train.labels, 1 - turned.train.rows % 2)


def test_names_in_doubt_are_not_taken():
    looped = Pets()
    looped.part = Subset(looped, [0])
    for dataset in (Pets(classes="ab") + Pets(classes="ba"), Pets(all=Pets(classes="abc")), looped):
        assert load(dataset).classes == ("0", "1")


@pytest.mark.parametrize(
    "item",
    [
        lambda image, label: {"path": "a.png", "image": image, "label": label},
        lambda image, label: (image, torch.eye(2)[label]),
        lambda image, label: (image, torch.tensor([float(label)])),
    ],
)
def test_items_as_people_return_them(item):
    assert load(Pets(item)).digest == load(Pets()).digest


@pytest.mark.parametrize("label", [0.9, torch.tensor([0.4, 0.6]), torch.ones(2)])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(PruneryError, match="class number"):
        load(Pets(lambda image, _: (image, label)))


def test_a_weighted_sampler_neither_loses_nor_repeats_images():
    sampler = WeightedRandomSampler([0] + [1, 9] * 9 + [1], 20)
    source = open_parts({"train": DataLoader(Pets(), 4, sampler=sampler)}, None, None, None)
    assert source.train.images(source.train.rows)[:, 0, 0, 0].tolist() == list(range(1, 20))
    assert "Each image counts once" in source.notes[0] and not source.balanced


def test_a_sampler_that_evens_out_the_classes_is_followed():
    rare = Subset(Pets(), [*range(0, 20, 2), 1, 3])
    sampler = WeightedRandomSampler([1 / 10] * 10 + [1 / 2] * 2, 12)
    data = load(DataLoader(rare, 4, sampler=sampler))
    assert data.balanced and not data.notes


def test_some_of_a_models_classes_are_matched_by_name():
    data = load(Pets(class_names=["dog", "cat"]), classes=("cat", "cow", "dog"))
    assert torch.equal(data.train.labels, 2 - 2 * (data.train.rows % 2))
