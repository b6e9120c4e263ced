"""A run with a goal, from its dense model on."""

from prunery.jobs.goals.course import Course
from prunery.jobs.goals.descent import descend
from prunery.jobs.goals.limits import fit_limits
from prunery.jobs.goals.meter import Meter
from prunery.recipes.context import Context
from prunery.recipes.straight_through import StraightThrough
from prunery.runs.result import Goal
from prunery.training.loop import Trainer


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
