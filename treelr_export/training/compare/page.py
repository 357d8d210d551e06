"""A comparison as one HTML page that loads nothing and runs no script."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from treelr_export.training.compare.contenders import SWEEP_SHAPE
from treelr_export.training.compare.importance import N_SHUFFLES, Importance, cumulative
from treelr_export.training.compare.markup import element
from treelr_export.training.compare.plots import COLOURS, INK, Axis, Series, bar, interval_plot, line_plot
from treelr_export.training.compare.quality import N_BLOCKS, Curve
from treelr_export.training.compare.result import Comparison, Model, Table, number, percent
from treelr_export.training.online.replay import FROZEN, RETRAINED

_GENERATOR = "treelr-export compare"
_SHOWN_COLUMNS = 20
_BLUE, _ORANGE = COLOURS[5], COLOURS[1]
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 1040px; margin: 0 auto;
       padding: 16px 20px 48px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin-bottom: 4px } h3 { font-size: 15px; margin: 18px 0 0 }
h2 { font-size: 20px; margin: 36px 0 6px; padding-top: 14px; border-top: 1px solid #ddd }
p, dl { margin: 6px 0; max-width: 860px } dl { font-size: 13px }
dt { font-weight: 600; float: left; margin-right: 8px } dd { margin: 0 0 5px }
.aside, small { color: #595959 } small { display: block; font-size: 12px; font-weight: 400; line-height: 1.1 }
.note { background: #fff6dd; padding: 6px 10px }
.scroll { overflow-x: auto } summary { cursor: pointer; margin: 8px 0 }
table { border-collapse: collapse; margin: 10px 0; font-variant-numeric: tabular-nums }
th, td { padding: 5px 11px; text-align: right; vertical-align: top; white-space: nowrap;
         border-bottom: 1px solid #e6e6e6 }
th { border-bottom-color: #888 } .left { text-align: left; white-space: pre-wrap; min-width: 120px; max-width: 380px }
td svg { margin-left: 8px } .ours tbody tr:last-child { font-weight: 600; background: #f2f6fa }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 16px 28px;
         margin: 14px 0 }
figure { margin: 0 } figcaption { font-weight: 600 } .plot { width: 100%; font-size: 12px; fill: #333 }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 13px; justify-content: center }
.legend svg { margin-right: 5px }
"""


def render(comparison: Comparison) -> str:
    title = f"Models for {comparison.target}"
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="generator", content=_GENERATOR),
        element("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", title),
        element("style", _STYLE),
    )
    body = element("body", element("h1", title), element("p", comparison.setting()))
    body.extend([element("p", note, class_="note") for note in comparison.notes])
    for section in (_models, _curves, _classes, _sizes, _importance, _groups, _replay, _readings):
        body.extend(list(section(comparison)))
    return f"<!doctype html>\n{tostring(element('html', head, body, lang='en'), 'unicode', 'html')}\n"


def is_report(path: Path) -> bool:
    """Whether a file is a page that `render` made."""
    try:
        with path.open("rb") as file:
            return f'content="{_GENERATOR}"'.encode() in file.read(200)
    except OSError:
        return False


def _models(found: Comparison) -> Iterator[Element]:
    yield element("h2", "On the test rows")
    yield _table(found.model_table(), "ours")
    meanings = {
        "regression": "RMSE and MAE are the root mean squared and the mean absolute error; lower is better.",
        "binary": "Calibration is expected over observed positives; 1 is best.",
        "multiclass": "AUC is the mean of each class against the rest. Calibration is expected over observed rows of "
        "the class that is furthest off; 1 is best.",
    }
    ne = "NE is log loss over that of always predicting the class rates; lower is better. " * bool(found.classes)
    yield _aside(
        f"{ne}{meanings[found.task]} ± gives a 95% interval, by a jackknife over {N_BLOCKS} blocks of the test rows. "
        "It covers the luck of the test rows, not of training. us/row is the exported model's time on the kernel."
    )
    changes = [(model.name, model.against_default, colour) for model, colour in _coloured(found)[:-1]]
    axis = Axis("Right of 0, the default is better", percent=True)
    described = (element(tag, text) for m in found.models for tag, text in (("dt", m.name), ("dd", m.description)))
    yield _plots(interval_plot(f"{found.loss_name} against the default", changes, axis), element("dl", *described))


def _curves(found: Comparison) -> Iterator[Element]:
    def series(curve_of: Callable[[Model], Curve | None], *, dots: bool) -> list[Series]:
        curves = ((model.name, curve_of(model), colour) for model, colour in _coloured(found))
        return [Series(name, curve.x, curve.y, colour, dots) for name, curve, colour in curves if curve and curve.x]

    plots = []
    if rocs := series(lambda model: model.roc, dots=False):
        for title, (x, y) in (("ROC curves", ((0.0, 1.0), (0.0, 1.005))), ("ROC curves, top left", _top_left(rocs))):
            axes = Axis("False positive rate", x), Axis("True positive rate", y)
            plots.append(line_plot(title, rocs, *axes, diagonal=True))
    predicted, observed = {
        "regression": ("Mean prediction", "Mean value"),
        "binary": ("Mean predicted probability", "Share of positives"),
        "multiclass": ("Mean probability of the predicted class", "Share predicted correctly"),
    }[found.task]
    bins = series(lambda model: model.reliability, dots=True)
    limits = Axis("").fitted([value for one in bins for value in (*one.x, *one.y)]).limits
    axes = Axis(predicted, limits), Axis(observed, limits)
    plots.append(line_plot("Calibration, by tenths of the rows", bins, *axes, diagonal=True))
    yield element("h2", "Ranking and calibration" if rocs else "Calibration")
    yield _plots(*plots)


def _top_left(rocs: Sequence[Series]) -> tuple[tuple[float, float], tuple[float, float]]:
    """A window on the bend of the last curve. A fixed one would be empty for most click models."""
    x, y = np.array(rocs[-1].x), np.array(rocs[-1].y)
    right = float(np.clip(1.3 * x[np.argmin(x**2 + (1 - y) ** 2)], 0.02, 0.4))
    low = float(np.median([np.interp(right / 4, one.x, one.y) for one in rocs]))
    high = max(float(np.interp(right, one.x, one.y)) for one in rocs)
    pad = max(high - low, 0.02) / 10
    return (0.0, right), (max(low - 2 * pad, 0.0), high + pad / 2)


def _classes(found: Comparison) -> Iterator[Element]:
    if not found.classes:
        return
    yield element("h2", "By class")
    yield _aside("Each row is given its most probable class. A rare class may never be the most probable.")
    for name in ("Recall", "Precision", "F1"):
        table = _table(found.class_table(name.lower()))
        if len(found.classes) > 10:
            yield element("details", element("summary", name), table, **({"open": ""} if name == "F1" else {}))
        else:
            yield from (element("h3", name), table)


def _sizes(found: Comparison) -> Iterator[Element]:
    sizes, ours, name = found.sizes, found.models[-1], found.loss_name
    counts, trees = [size.n_trees for size in sizes], Axis("Number of trees", log=True)
    losses = [
        Series("Trees alone", counts, [size.trees_alone for size in sizes], _ORANGE),
        Series("With an L2 head", counts, [size.with_head for size in sizes], _BLUE),
    ]
    times = [
        Series("Stock onnxruntime", counts, [size.latency.stock_us for size in sizes], _ORANGE),
        Series("Kernel", counts, [size.latency.kernel_us for size in sizes], _BLUE),
    ]
    if ours.n_trees:
        losses.append(Series(ours.name, [ours.n_trees], [ours.figures[found.loss_key].value], INK))
        times.append(Series(f"{ours.name}, kernel", [ours.n_trees], [ours.latency.kernel_us], INK))
    yield element("h2", "How many trees")
    yield _aside(f"{SWEEP_SHAPE}, alone and with a tuned head on their leaves. {found.timing}")
    yield _plots(
        line_plot(f"{name} against the number of trees", losses, trees, Axis(name)),
        line_plot("Latency against the number of trees", times, trees, Axis("Microseconds a row", log=True)),
    )
    yield _table(found.size_table())


def _importance(found: Comparison) -> Iterator[Element]:
    ranked = found.importances
    gains, rises = [one.gain for one in ranked], [one.permutation for one in ranked]
    most_gain, most_rise = (max(filter(math.isfinite, values), default=0) or 1 for values in (gains, rises))

    def table(part: Sequence[Importance]) -> Element:
        rows = [
            [
                element("td", one.column, class_="left"),
                element("td", percent(one.permutation), bar(one.permutation / abs(most_rise), _BLUE)),
                element("td", f"{one.gain:.1%}", bar(one.gain / most_gain, _ORANGE)),
            ]
            for one in part
        ]
        return _grid(("Column", f"{found.loss_name} when shuffled", "Share of gain"), rows, 1)

    yield element("h2", "Which columns matter")
    yield _aside(
        f"For the default model. Each column was shuffled {N_SHUFFLES} times among {found.n_shuffled_rows:,} test "
        "rows. Gain is what the trees' splits won in training, so it leaves out the head and favours columns with "
        "many values."
    )
    yield table(ranked[:_SHOWN_COLUMNS])
    if rest := ranked[_SHOWN_COLUMNS:]:
        yield element("details", element("summary", f"{len(rest):,} more"), table(rest))
    counts = range(len(ranked) + 1)
    curves = [
        Series("By gain", counts, cumulative(gains), _ORANGE, dots=False),
        Series("By permutation", counts, cumulative(rises), _BLUE, dots=False),
    ]
    axes = Axis("Most important columns", (0, len(ranked)), whole=True), Axis("Share", (0, 1.02), percent=True)
    yield _plots(line_plot("Cumulative importance", curves, *axes))


def _groups(found: Comparison) -> Iterator[Element]:
    yield element("h2", "With groups of columns left out")
    if not found.ablations:
        yield _aside("No groups were named. Name each with --group, as in --group history=clicks_7d,views_*.")
        return
    yield _aside("The default model, trained again without each group.")
    yield _table(found.ablation_table())
    changes = [(ablation.group, ablation.against_default, _BLUE) for ablation in found.ablations]
    axis = Axis("Right of 0, the group helps", percent=True)
    yield _plots(interval_plot(f"Change in {found.loss_name} without the group", changes, axis))


def _replay(found: Comparison) -> Iterator[Element]:
    if (replay := found.replay) is None:
        return
    periods, frozen = range(1, len(replay.periods) + 1), replay.ne[FROZEN]
    learners = [name for name in replay.ne if name not in (FROZEN, RETRAINED)]
    colours = dict(zip(learners, COLOURS * len(learners), strict=False))

    def series(values_of: Callable[[str], Sequence[float]]) -> list[Series]:
        return [
            Series(name, periods, values_of(name), colours.get(name, INK), dashed=name == RETRAINED)
            for name in replay.ne
        ]

    period = Axis("Period", whole=True)
    against_frozen = series(lambda name: (np.divide(replay.ne[name], frozen) - 1).tolist())
    by_age = Series("Never updated", range(len(replay.ne_by_age)), [ne - 1 for ne in replay.ne_by_age], INK)
    age_axes = Axis("Periods since training", whole=True), Axis("NE against the freshest model", percent=True)
    yield element("h2", "Over time")
    yield _aside(
        f"{SWEEP_SHAPE} with a head, trained on the earliest {replay.n_train_rows:,} rows. The model is then left "
        "frozen, has its head updated by each online learner, or is retrained. Every row is scored before it is "
        "learned from."
    )
    yield _plots(
        line_plot("NE over time", series(replay.ne.__getitem__), period, Axis("NE")),
        line_plot("NE against the frozen model", against_frozen, period, Axis("Change in NE", percent=True)),
        line_plot("NE against the age of the model", [by_age], *age_axes),
    )
    rows: list[tuple[str | tuple[str, str], ...]] = [
        (f"{place}: {start}", f"{n_rows:,}", *(number(values[place - 1]) for values in replay.ne.values()))
        for place, start, n_rows in zip(periods, replay.periods, replay.n_rows, strict=True)
    ]
    rows.append(("All", f"{sum(replay.n_rows):,}", *(number(replay.overall[name]) for name in replay.ne)))
    yield _table(Table(("Period and its start", "Rows", *replay.ne), rows), "ours")
    ages = Table((age_axes[0].title, *map(str, by_age.x)), [(age_axes[1].title, *map(percent, by_age.y))])
    yield _table(ages)


def _readings(found: Comparison) -> Iterator[Element]:
    table = Table(("Column", "Read as", ""), [(one.column, one.role, one.detail) for one in found.readings], n_left=3)
    yield element("h2", "How the table was read")
    yield element("details", element("summary", f"{len(found.readings):,} columns"), _table(table))


def _coloured(found: Comparison) -> list[tuple[Model, str]]:
    return list(zip(found.models, (*COLOURS[: len(found.models) - 1], INK), strict=True))


def _aside(text: str) -> Element:
    return element("p", text, class_="aside")


def _plots(*figures: Element) -> Element:
    return element("div", *figures, class_="plots")


def _table(table: Table, style: str = "") -> Element:
    def cell(place: int, content: str | tuple[str, str]) -> Element:
        if isinstance(content, str):
            return element("td", content, class_="left") if place < table.n_left else element("td", content)
        return element("td", content[0], " ", element("small", content[1]))

    return _grid(table.header, [[cell(*pair) for pair in enumerate(row)] for row in table.rows], table.n_left, style)


def _grid(header: Sequence[str], rows: Sequence[Sequence[Element]], n_left: int, style: str = "") -> Element:
    headings = (element("th", text, class_="left" if place < n_left else "") for place, text in enumerate(header))
    head, body = element("thead", element("tr", *headings)), element("tbody", *(element("tr", *row) for row in rows))
    return element("div", element("table", head, body, class_=style), class_="scroll")
