from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from prunery.data import folders
from prunery.data.history import NEW, TEST, TRAIN, VAL, History
from prunery.data.near_duplicates import draw_sides
from prunery.data.opening import open_source
from prunery.data.photo_store import PhotoStore
from prunery.data.selection import image_hash
from prunery.data.split import Split, at_side
from tests.helpers import write_folder

SHARES = {TEST: 0.2, VAL: 0.2}


def bursts(seed, counts, shots):
    """For each class so many scenes, each shot so many times."""
    random = np.random.default_rng(seed)
    scenes = np.arange(sum(counts)).repeat(shots)
    features = random.normal(size=(sum(counts), 64))[scenes]
    features += 0.1 * random.normal(size=features.shape)
    labels = np.arange(len(counts)).repeat(counts)[scenes]
    split = Split.whole(torch.zeros(len(scenes)), labels, hashes=[*map(image_hash, features)])
    return split, torch.tensor(features), scenes


@given(st.integers(0, 99), st.lists(st.integers(5, 40), min_size=2, max_size=4), st.integers(1, 3))
def test_a_burst_stays_on_one_side_and_every_class_is_on_each(seed, counts, shots):
    split, features, scenes = bursts(seed, counts, shots)
    sides = draw_sides(split, features, SHARES, History()).sides(split)
    assert all(len({*sides[scenes == scene]}) == 1 for scene in scenes)
    for label in split.labels.unique():
        own = sides[split.labels == label]
        assert {*own} == {TRAIN, VAL, TEST}
        assert abs((own == TEST).sum() - 0.2 * len(own)) <= shots


@given(st.integers(0, 99))
def test_known_photos_keep_their_side_and_take_new_shots_there(seed):
    split, features, scenes = bursts(seed, [30, 30], 2)
    first = torch.arange(0, len(split), 4)
    known = draw_sides(split.select(first), features[first], SHARES, History())
    before, after = known.sides(split), draw_sides(split, features, SHARES, known).sides(split)
    assert (after[before != NEW] == before[before != NEW]).all() and NEW not in after
    assert all(len({*after[scenes == scene]}) == 1 for scene in scenes)


def test_a_photo_with_near_duplicates_is_no_likelier_to_be_held_out():
    held = []
    for seed in range(30):
        split, features, scenes = bursts(seed, [220], 8)
        kept = torch.from_numpy(np.flatnonzero((scenes < 20) | (np.arange(len(scenes)) % 8 == 0)))
        sides = draw_sides(split.select(kept), features[kept], SHARES, History()).sides(split)
        held.append(np.mean(sides[scenes < 20] != TRAIN))
    assert abs(np.mean(held) - sum(SHARES.values())) < 0.07


def test_photos_from_a_fixed_camera_are_still_divided():
    split, features, _ = bursts(0, [1, 1], 100)
    sides = draw_sides(split, features, SHARES, History()).sides(split)
    assert all(20 <= (sides == side).sum() <= 60 for side in SHARES)


def test_bursts_leave_half_of_a_small_class_to_train_on():
    split, features, _ = bursts(0, [2, 2, 2], 2)
    sides = draw_sides(split, features, SHARES, History()).sides(split)
    assert split.labels[sides == TRAIN].bincount().tolist() == [2, 2, 2]


def test_a_store_gives_the_same_pixels_from_one_decoding(monkeypatch):
    root, decoded, decode = write_folder("photos"), [], folders.decode
    plain = Split.of(open_source(root, 3, (24, 24)).train)
    wanted = plain.images(torch.arange(len(plain)))
    monkeypatch.setattr(folders, "decode", lambda file: decoded.append(file) or decode(file))
    with closing(PhotoStore(24, Path())) as store:
        stored = Split.of(open_source(root, 3, (24, 24), store=store).train)
        assert sorted(decoded) == sorted(root.resolve().rglob("*.png"))
        for file in decoded:
            file.unlink()
        assert torch.equal(stored.images(torch.arange(len(stored))), wanted)
        small = at_side(stored, 10).images(torch.tensor([3]))[0].permute(1, 2, 0).numpy()
    by_pillow = Image.fromarray(wanted[3].permute(1, 2, 0).numpy()).resize((10, 10), Image.BILINEAR)
    assert np.abs(small.astype(int) - np.asarray(by_pillow)).max() <= 1
