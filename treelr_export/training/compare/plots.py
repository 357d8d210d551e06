"""The report's plots, drawn by matplotlib as HTML `figure` elements with inline SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, fromstring

import numpy as np

from treelr_export.training.compare.importance import cumulative
from treelr_export.training.compare.quality import Curve, Estimate
from treelr_export.training.compare.result import Comparison, ModelResult
from treelr_export.training.online.replay import FROZEN, RETRAINED, Replay

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# Okabe and Ito's colours, which stay distinct for colour-blind readers
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#0072b2", "#8a7b00", "#777777")
BLUE, ORANGE, BLACK = COLOURS[5], COLOURS[1], "#111111"
AGE, NE_BY_AGE = "Periods since training", "NE against the freshest model"
_MAX_NAME_LENGTH = 16
_SETTINGS = {
    "text.parse_math": False,  # a name such as $x$ is plain text
    "svg.fonttype": "none",  # the browser draws the text, so it can be searched and may be in any script
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "axes.edgecolor": "#aaaaaa",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e4e4",
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 2.8,  # long enough to show dashes
}


def against_default(comparison: Comparison) -> Element:
    baselines = zip(comparison.models[:-1], COLOURS, strict=False)
    rows = [(model.name, model.against_default, colour) for model, colour in baselines]
    return _intervals(f"{comparison.loss_name} against the default", rows, "Right of 0, the default is better")


def ablations(comparison: Comparison) -> Element:
    rows = [(ablation.group, ablation.against_default, BLUE) for ablation in comparison.ablations]
    return _intervals(f"Change in {comparison.loss_name} without the group", rows, "Right of 0, the group helps")


def roc_curves(comparison: Comparison) -> list[Element]:
    """The whole curves and their top left; nothing for regression, or if the test rows hold one class."""
    curves = [
        (model.name, model.roc, colour) for model, colour in _with_colours(comparison) if model.roc and model.roc.x
    ]
    if not curves:
        return []

    windows = {
        "ROC curves": ((0.0, 1.0), (0.0, 1.005)),
        "ROC curves, top left": _top_left([roc for _, roc, _ in curves]),
    }
    figures = []
    for title, (xlim, ylim) in windows.items():
        with _plot(title, "False positive rate", "True positive rate") as (figure, axes):
            for name, roc, colour in curves:
                axes.plot(roc.x, roc.y, label=name, color=colour)
            _diagonal(axes, xlim, ylim)
        figures.append(figure)
    return figures


def calibration(comparison: Comparison) -> Element:
    xlabel, ylabel = {
        "regression": ("Mean prediction", "Mean value"),
        "binary": ("Mean predicted probability", "Fraction of positives"),
        "multiclass": ("Mean probability of the predicted class", "Fraction predicted correctly"),
    }[comparison.task]
    with _plot("Calibration, by decile", xlabel, ylabel) as (figure, axes):
        for model, colour in _with_colours(comparison):
            axes.plot(model.reliability.x, model.reliability.y, "o-", label=model.name, color=colour)
        ends = [*axes.get_xlim(), *axes.get_ylim()]
        limits = min(ends), max(ends)
        _diagonal(axes, limits, limits)
    return figure


def sweep(comparison: Comparison) -> list[Element]:
    points = comparison.sizes
    default = comparison.models[-1]
    loss = comparison.loss_name
    n_trees = [point.n_trees for point in points]
    with _plot(f"{loss} against the number of trees", "Number of trees", loss) as (losses, axes):
        axes.plot(n_trees, [point.trees_alone for point in points], "o-", label="Trees alone", color=ORANGE)
        axes.plot(n_trees, [point.with_head for point in points], "o-", label="With an L2 head", color=BLUE)
        if default.n_trees:
            axes.plot(default.n_trees, default.figures[comparison.loss_key].value, "D", label=default.name, color=BLACK)
        axes.set_xscale("log")
        _log_ticks(axes.xaxis)
    with _plot("Latency against the number of trees", "Number of trees", "Microseconds per row") as (latencies, axes):
        axes.plot(n_trees, [point.latency.stock_us for point in points], "o-", label="Stock onnxruntime", color=ORANGE)
        axes.plot(n_trees, [point.latency.kernel_us for point in points], "o-", label="Kernel", color=BLUE)
        if default.n_trees:
            axes.plot(default.n_trees, default.latency.kernel_us, "D", label=f"{default.name}, kernel", color=BLACK)
        axes.set(xscale="log", yscale="log")
        _log_ticks(axes.xaxis)
        _log_ticks(axes.yaxis)
    return [losses, latencies]


def cumulative_importance(comparison: Comparison) -> Element:
    ranked = comparison.importances
    with _plot("Cumulative importance", "Most important columns", "Fraction of the total") as (figure, axes):
        axes.plot(cumulative([entry.gain for entry in ranked]), label="By gain", color=ORANGE)
        axes.plot(cumulative([entry.permutation for entry in ranked]), label="By permutation", color=BLUE)
        axes.set(xlim=(0, len(ranked)), ylim=(0, 1.02))
        axes.locator_params(axis="x", integer=True)
        _percent_ticks(axes.yaxis)
    return figure


def over_time(replay: Replay) -> list[Element]:
    periods = range(1, len(replay.periods) + 1)
    learners = [name for name in replay.ne if name not in (FROZEN, RETRAINED)]
    colours = dict(zip(learners, COLOURS, strict=False))

    def draw(axes: "Axes", name: str, values: Sequence[float]) -> None:
        axes.plot(periods, values, "o--" if name == RETRAINED else "o-", label=name, color=colours.get(name, BLACK))
        axes.locator_params(axis="x", integer=True)

    with _plot("NE over time", "Period", "NE") as (absolute, axes):
        for name, ne in replay.ne.items():
            draw(axes, name, ne)
    with _plot("NE against the frozen model", "Period", "Change in NE") as (relative, axes):
        for name, ne in replay.ne.items():
            draw(axes, name, (np.divide(ne, replay.ne[FROZEN]) - 1).tolist())
        _percent_ticks(axes.yaxis)
    with _plot("NE against the age of the model", AGE, NE_BY_AGE) as (by_age, axes):
        axes.plot([ne - 1 for ne in replay.ne_by_age], "o-", label="Never updated", color=BLACK)
        axes.locator_params(axis="x", integer=True)
        _percent_ticks(axes.yaxis)
    return [absolute, relative, by_age]


def _intervals(title: str, rows: Sequence[tuple[str, Estimate, str]], xlabel: str) -> Element:
    """A point and its interval for each (name, estimate, colour), beside a line at zero."""
    with _plot(title, xlabel, "", height=0.6 + 0.3 * len(rows)) as (figure, axes):
        axes.axvline(0, color=BLACK, linewidth=0.8)
        for index, (_, estimate, colour) in enumerate(rows):
            axes.plot([estimate.low, estimate.high], [index, index], color=colour)
            axes.plot(estimate.value, index, "o", color=colour, markersize=6)
        axes.set_yticks(range(len(rows)), [_tick_text(name) for name, _, _ in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.grid(False, axis="y")
        axes.locator_params(axis="x", nbins=6)
        _percent_ticks(axes.xaxis)
    return figure


@contextmanager
def _plot(title: str, xlabel: str, ylabel: str, *, height: float = 3.9) -> Iterator[tuple[Element, "Axes"]]:
    """Yield an HTML figure and the axes to draw on. The drawing is added to the figure when the block ends."""
    from matplotlib import style
    from matplotlib.figure import Figure

    figure = Element("figure")
    SubElement(figure, "figcaption").text = title
    # "default" overrides the user's matplotlibrc. The salt makes ids repeatable, and distinct between plots.
    with style.context(["default", _SETTINGS | {"svg.hashsalt": title}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawing = Figure(figsize=(5, height), layout="constrained")
        axes = drawing.add_subplot(xlabel=xlabel, ylabel=ylabel)
        yield figure, axes
        if axes.get_legend_handles_labels()[1]:
            drawing.legend(loc="outside lower center", ncols=3)
        text = io.StringIO()
        drawing.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    figure.append(_inline(text.getvalue(), title))


def _inline(document: str, title: str) -> Element:
    """An SVG document as an HTML element, which has no XML namespaces and shares its ids with the page."""
    svg = fromstring(document)
    for node in svg.iter():
        node.tag = node.tag.rpartition("}")[2]
        node.attrib = {name.rpartition("}")[2]: value for name, value in node.items()}
        if node.tag == "g":
            node.attrib.pop("id", None)  # such as "axes_1", in every plot
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": title, "class": "plot"}
    return svg


def _tick_text(name: str) -> str:
    """Shortened to fit, and without control characters, which XML forbids."""
    text = "".join(character if character.isprintable() else " " for character in name)
    return text if len(text) <= _MAX_NAME_LENGTH else text[: _MAX_NAME_LENGTH - 1] + "…"


def _percent_ticks(axis: "Axis") -> None:
    axis.set_major_formatter(lambda value, _: f"{round(100 * value, 9):z,.6g}%")


def _log_ticks(axis: "Axis") -> None:
    """Plain numbers, as the default labels are mathtext."""
    from matplotlib.ticker import LogLocator, NullLocator

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high / low > 2000 else (1, 2, 5), numticks=20))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter("{x:,.7g}")


def _diagonal(axes: "Axes", xlim: tuple[float, float], ylim: tuple[float, float]) -> None:
    axes.plot(xlim, xlim, "--", color="#999999", linewidth=0.8, zorder=1)
    axes.set(xlim=xlim, ylim=ylim)


def _top_left(rocs: Sequence[Curve]) -> tuple[tuple[float, float], tuple[float, float]]:
    """Axis limits around the elbow of the last curve. Fixed limits would show nothing for most click models."""
    x, y = np.array(rocs[-1].x), np.array(rocs[-1].y)
    right = float(np.clip(1.3 * x[np.argmin(x**2 + (1 - y) ** 2)], 0.02, 0.4))
    low = float(np.median([np.interp(right / 4, roc.x, roc.y) for roc in rocs]))
    high = max(float(np.interp(right, roc.x, roc.y)) for roc in rocs)
    pad = max(high - low, 0.02) / 10
    return (0.0, right), (max(low - 2 * pad, 0.0), high + pad / 2)


def _with_colours(comparison: Comparison) -> list[tuple[ModelResult, str]]:
    """The default model is last, and black."""
    return list(zip(comparison.models, (*COLOURS[: len(comparison.models) - 1], BLACK), strict=True))
