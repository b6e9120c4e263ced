"""review.json: the photos that deserve a look. Each list has the most telling entries first."""

from typing import NotRequired, TypedDict


class Photo(TypedDict):
    # Its path within the dataset, as in split.json.
    image: str
    split: str
    label: str
    # In base64, for those that the report shows.
    jpeg: NotRequired[str]


class Mistake(Photo):
    answer: str
    probability: float


class Suspect(Photo):
    looks_like: str


class Confusion(TypedDict):
    """`mistakes` counts the first class's test images that got the second, and the reverse."""

    classes: list[str]
    mistakes: list[int]


class Duplicate(TypedDict):
    photos: list[Photo]
    # Otherwise they only look the same.
    identical: bool
    labels: int


class Review(TypedDict):
    mistakes: list[Mistake]
    confusions: list[Confusion]
    suspects: list[Suspect]
    duplicates: list[Duplicate]


class ReviewCounts(TypedDict):
    """What result.json has of it."""

    mistakes: int
    # None if the classes were not told apart well enough to doubt a label.
    suspects: int | None
    duplicates: int
    under_two_labels: int
    # How many images there was time for, and how many the three splits have.
    labels_checked: int
    images_compared: int
    images: int
    # Whether the net that judged the labels had been trained on them.
    judge_saw_labels: bool
