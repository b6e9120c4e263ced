"""A run with a goal, from its dense model on."""

from prunery.compress.search.course import Course
from prunery.compress.search.descent import descend
from prunery.compress.search.limits import fit_limits
from prunery.compress.search.meter import Meter
from prunery.runs.result import Goal
from prunery.train.loop import Trainer
from prunery.train.recipes.recipe import Context
from prunery.train.recipes.straight_through import StraightThrough


def pursue(settings: StraightThrough, trainer: Trainer, context: Context) -> Goal:
    """Leaves the trainer's model as it is to be delivered."""
    meter = Meter(settings, trainer, context)
    course = Course(settings, trainer, context, meter)
    points, stages = descend(course) if settings.searches else fit_limits(course)
    return Goal(
        name=str(settings.goal),
        max_drop=settings.max_drop,
        max_class_drop=settings.max_class_drop,
        max_ms=settings.max_ms,
        max_size=settings.max_size,
        val_images=len(meter.data.val),
        points=points,
        stages=stages,
    )
