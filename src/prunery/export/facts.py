"""What every export must carry beside the network, to get from a picture to a named class."""

from dataclasses import asdict
from typing import Any

from prunery_runtime.graph.model_file import ModelFile


def facts(model: ModelFile) -> dict[str, Any]:
    """For JSON. `classes` and `preprocess` are absent if the model file records none."""
    known = {
        "input_shape": model.graph.input_shape,
        "preprocess": model.preprocess and model.preprocess.as_dict(),
        "ending": model.ending,
        "confidence": asdict(model.confidence_or_default),
        "classes": model.classes and model.class_names,
    }
    return {name: fact for name, fact in known.items() if fact}


def fitting_words(model: ModelFile) -> str:
    """`Preprocess.fit`, for whoever must repeat it."""
    if model.preprocess is None:
        return "The model file does not record how pictures are fitted and normalised."
    channels, height, width = model.graph.input_shape
    size, sides = f"{width} wide and {height} high", model.preprocess.resize
    if sides is None:
        steps = f"cut out the largest centred part of the right proportions, and scale it to {size}"
    elif sides == (height, width):
        steps = f"squash the whole of it to {size}, with no crop"
    else:
        scaled = f"squash it to {sides[-1]} wide and {sides[0]} high"
        scaled = scaled if len(sides) == 2 else f"scale its shorter side to {sides[0]}"
        steps = f"{scaled}, and cut out the middle, {size}, filling any margin with black"
    colours = {1: " Then make it grey: 0.299 R + 0.587 G + 0.114 B.", 3: " The order is R, G, B."}
    return (
        f"To fit a picture: turn it upright, put any transparency on white, {steps}. Scale as "
        f"Pillow's {model.preprocess.resample or 'bilinear'} filter does."
        f"{colours.get(channels, '')}"
    )


def output_words(model: ModelFile) -> str:
    if model.graph.output_shape != (1, 1, 1):
        return f"The outputs are {model.ending}."
    what = "probability" if model.ending == "probabilities" else "logit"
    return f"The one output is the {what} of the second class."
