"""What every page shares: escaped templates, and plots that travel inside the file."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("prunery.runs.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: Path, **values: Any) -> bytes:
    # A file name that is not valid Unicode must not stop the report.
    page = _TEMPLATES.from_string(template.read_text("utf-8")).render(**values)
    return page.encode(errors="replace")


def new_plot(*panels: tuple[str, str]) -> tuple[Figure, list[Axes]]:
    """One panel for each pair of x and y labels."""
    figure = Figure((min(10, 6 * len(panels)), 3.1), layout="constrained")
    axes = list(figure.subplots(1, len(panels), squeeze=False)[0])
    for each, (x, y) in zip(axes, panels, strict=True):
        each.set(xlabel=x, ylabel=y)
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    return figure, axes


def plain(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
