"""A comparison as one HTML page that loads nothing and runs no script."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from treelr_export.data.column_names import loosely
from treelr_export.training.compare import plots
from treelr_export.training.compare.importance import N_SHUFFLES, Importance
from treelr_export.training.compare.model_specs import SWEEP_DESCRIPTION
from treelr_export.training.compare.quality import N_BLOCKS
from treelr_export.training.compare.result import Comparison, ReportTable, number, percent

_TITLE = "Models for {}"
_GENERATOR = "treelr-export compare"
_SHOWN_COLUMNS = 20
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
.bar { display: inline-block; width: 130px; height: 11px; margin-left: 8px; print-color-adjust: exact }
.highlight-last tbody tr:last-child { font-weight: 600; background: #f2f6fa }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 16px 28px;
         margin: 14px 0 }
figure { margin: 0 } figcaption { font-weight: 600 } .plot { width: 100% }
.plot text { font-family: system-ui, sans-serif !important; white-space: pre }
"""


def render(comparison: Comparison) -> str:
    title = _TITLE.format(comparison.target)
    head = _element(
        "head",
        _element("meta", charset="utf-8"),
        _element("meta", name="generator", content=_GENERATOR),
        _element("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        _element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _element("title", title),
        _element("style", _STYLE),
    )
    body = _element("body", _element("h1", title), _element("p", comparison.setting()))
    body.extend([_element("p", note, class_="note") for note in comparison.notes])
    for section in (_models, _curves, _classes, _sizes, _importance, _groups, _replay, _readings):
        body.extend(list(section(comparison)))
    return f"<!doctype html>\n{tostring(_element('html', head, body, lang='en'), 'unicode', 'html')}\n"


def is_report(path: Path, target: str) -> bool:
    """Whether a file is a page that `render` made for this target."""
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            start = file.read(4096)
        title = tostring(_element("title", _TITLE.format(target)), "unicode", "html")
        return f'content="{_GENERATOR}"' in start and loosely(title) in loosely(start)
    except OSError:
        return False


def _models(comparison: Comparison) -> Iterator[Element]:
    yield _element("h2", "On the test rows")
    yield _table(comparison.model_table(), "highlight-last")
    meanings = {
        "regression": "RMSE and MAE are the root mean squared and the mean absolute error; lower is better.",
        "binary": "Calibration is expected over observed positives; 1 is best.",
        "multiclass": "AUC is the one-vs-rest macro average. Calibration is expected over observed rows of "
        "the worst-calibrated class; 1 is best.",
    }
    meaning = meanings[comparison.task]
    if comparison.classes:
        meaning = f"NE is log loss over that of always predicting the class rates; lower is better. {meaning}"
    yield _aside(
        f"{meaning} ± gives a 95% interval, by a jackknife over {N_BLOCKS} blocks of the test rows. "
        "It covers sampling error in the test rows, not variance from training. "
        "us/row is the exported model's time on the kernel."
    )
    descriptions = _element("dl")
    for model in comparison.models:
        descriptions.extend([_element("dt", model.name), _element("dd", model.description)])
    yield _plot_grid(plots.against_default(comparison), descriptions)


def _curves(comparison: Comparison) -> Iterator[Element]:
    rocs = plots.roc_curves(comparison)
    yield _element("h2", "Ranking and calibration" if rocs else "Calibration")
    yield _plot_grid(*rocs, plots.calibration(comparison))


def _classes(comparison: Comparison) -> Iterator[Element]:
    if not comparison.classes:
        return
    yield _element("h2", "By class")
    yield _aside("The predicted class is the most probable one, so a rare class may never be predicted.")
    for name in ("Recall", "Precision", "F1"):
        table = _table(comparison.class_table(name.lower()))
        if len(comparison.classes) > 10:
            yield _element("details", _element("summary", name), table, **({"open": ""} if name == "F1" else {}))
        else:
            yield from (_element("h3", name), table)


def _sizes(comparison: Comparison) -> Iterator[Element]:
    yield _element("h2", "How many trees")
    yield _aside(f"{SWEEP_DESCRIPTION}, alone and with a tuned head on their leaves. {comparison.timing}")
    yield _plot_grid(*plots.sweep(comparison))
    yield _table(comparison.size_table())


def _importance(comparison: Comparison) -> Iterator[Element]:
    ranked = comparison.importances
    max_gain = _largest(entry.gain for entry in ranked)
    max_increase = _largest(entry.permutation for entry in ranked)

    def table(part: Sequence[Importance]) -> Element:
        rows = [
            [
                _element("td", entry.column, class_="left"),
                _element("td", percent(entry.permutation), _bar(entry.permutation / abs(max_increase), plots.BLUE)),
                _element("td", f"{entry.gain:.1%}", _bar(entry.gain / max_gain, plots.ORANGE)),
            ]
            for entry in part
        ]
        return _grid(("Column", f"{comparison.loss_name} when shuffled", "Fraction of gain"), rows, 1)

    yield _element("h2", "Which columns matter")
    yield _aside(
        f"For the default model. Each column was shuffled {N_SHUFFLES} times among {comparison.n_shuffled_rows:,} test "
        "rows. Gain is the training loss reduction from the trees' splits, so it ignores the head and favours "
        "columns with many values."
    )
    yield table(ranked[:_SHOWN_COLUMNS])
    rest = ranked[_SHOWN_COLUMNS:]
    if rest:
        yield _element("details", _element("summary", f"{len(rest):,} more"), table(rest))
    yield _plot_grid(plots.cumulative_importance(comparison))


def _groups(comparison: Comparison) -> Iterator[Element]:
    yield _element("h2", "With groups of columns left out")
    if not comparison.ablations:
        yield _aside("No groups were named. Name each with --group, as in --group history=clicks_7d,views_*.")
        return
    yield _aside("The default model, trained again without each group.")
    yield _table(comparison.ablation_table())
    yield _plot_grid(plots.ablations(comparison))


def _replay(comparison: Comparison) -> Iterator[Element]:
    replay = comparison.replay
    if replay is None:
        return
    periods = range(1, len(replay.periods) + 1)
    yield _element("h2", "Over time")
    yield _aside(
        f"{SWEEP_DESCRIPTION} with a head, trained on the earliest {replay.n_train_rows:,} rows. The model is then "
        "left frozen, has its head updated by each online learner, or is retrained. Every row is scored before it is "
        "learned from."
    )
    yield _plot_grid(*plots.over_time(replay))
    rows: list[tuple[str | tuple[str, str], ...]] = [
        (f"{index}: {start}", f"{n_rows:,}", *(number(values[index - 1]) for values in replay.ne.values()))
        for index, start, n_rows in zip(periods, replay.periods, replay.n_rows, strict=True)
    ]
    rows.append(("All", f"{sum(replay.n_rows):,}", *(number(replay.overall[name]) for name in replay.ne)))
    yield _table(ReportTable(("Period and its start", "Rows", *replay.ne), rows), "highlight-last")
    ages = (plots.AGE, *map(str, range(len(replay.ne_by_age))))
    yield _table(ReportTable(ages, [(plots.NE_BY_AGE, *(percent(ne - 1) for ne in replay.ne_by_age))]))


def _readings(comparison: Comparison) -> Iterator[Element]:
    table = ReportTable(
        ("Column", "Read as", ""), [(entry.column, entry.role, entry.detail) for entry in comparison.readings], n_left=3
    )
    yield _element("h2", "How the table was read")
    yield _element("details", _element("summary", f"{len(comparison.readings):,} columns"), _table(table))


def _element(tag: str, *children: Element | str, **attributes: str) -> Element:
    """Strings are added as text, so a column name cannot become markup. Write `class_` and `http_equiv`."""
    node = Element(tag, {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()})
    for child in children:
        if not isinstance(child, str):
            node.append(child)
        elif len(node):
            node[-1].tail = (node[-1].tail or "") + child
        else:
            node.text = (node.text or "") + child
    return node


def _largest(values: Iterable[float]) -> float:
    return max(filter(math.isfinite, values), default=0) or 1


def _bar(fraction: float, colour: str) -> Element:
    length = np.clip(np.nan_to_num(fraction), 0, 1)
    return _element("span", class_="bar", style=f"background: linear-gradient(90deg, {colour} {length:.1%}, #0000 0)")


def _aside(text: str) -> Element:
    return _element("p", text, class_="aside")


def _plot_grid(*figures: Element) -> Element:
    return _element("div", *figures, class_="plots")


def _table(table: ReportTable, style: str = "") -> Element:
    def cell(index: int, content: str | tuple[str, str]) -> Element:
        if isinstance(content, str):
            return _element("td", content, class_="left") if index < table.n_left else _element("td", content)
        return _element("td", content[0], " ", _element("small", content[1]))

    return _grid(table.header, [[cell(*pair) for pair in enumerate(row)] for row in table.rows], table.n_left, style)


def _grid(header: Sequence[str], rows: Sequence[Sequence[Element]], n_left: int, style: str = "") -> Element:
    headings = (_element("th", text, class_="left" if index < n_left else "") for index, text in enumerate(header))
    head, body = (
        _element("thead", _element("tr", *headings)),
        _element("tbody", *(_element("tr", *row) for row in rows)),
    )
    return _element("div", _element("table", head, body, class_=style), class_="scroll")
