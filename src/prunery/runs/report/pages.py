"""What every page shares: escaped templates, and plots that travel inside the file."""

import base64
import io
from decimal import Decimal
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from prunery.runs.report.hidden_paths import image_name
from prunery.runs.report.photos import counted
from prunery.runs.report.terms import Terms

# A phone shows a panel of this size at about the size of the text around it.
PHONE_PANEL_INCHES = (3.9, 2.9)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("prunery.runs.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "thousands": "{:,}".format,
    "counted": counted,
    "image_name": image_name,
    "rough_share": lambda x: f"{Decimal(f'{x:.1g}'):%}",
}


def render(template: Path, **values: Any) -> bytes:
    # A file name that is not valid Unicode must not stop the report.
    page = _TEMPLATES.from_string(template.read_text("utf-8")).render(terms=Terms(), **values)
    return page.encode(errors="replace")


def new_plot(*panels: tuple[str, str], columns: int | None = None) -> tuple[Figure, list[Axes]]:
    """One panel for each pair of x and y labels, by default in one row."""
    columns = columns or len(panels)
    rows = len(panels) // columns
    figure = Figure((min(10, 6 * columns), 3.1 * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for each, (x, y) in zip(axes, panels, strict=True):
        each.set(xlabel=x, ylabel=y)
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    return figure, axes


def small_plot(x: str, y: str) -> tuple[Figure, Axes]:
    """One panel. A page sets several in a row, or on a phone below each other."""
    figure, (panel,) = new_plot((x, y))
    figure.set_size_inches(PHONE_PANEL_INCHES)
    return figure, panel


def log_x_axis(panel: Axes) -> None:
    """Once its points are drawn, since the ticks follow their range."""
    panel.set_xscale("log")
    panel.margins(x=0.12)
    low, high = panel.get_xlim()
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:,g}"))
    panel.xaxis.set_minor_formatter(NullFormatter())


def plain(text: str) -> str:
    """Matplotlib reads what stands between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
