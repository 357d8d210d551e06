"""Line plots, interval plots and bars as inline SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

import numpy as np

from treelr_export.training.compare.markup import element
from treelr_export.training.compare.quality import Estimate
from treelr_export.training.compare.result import percent

# Okabe and Ito's colours, which stay distinct for colour-blind readers
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#0072b2", "#8a7b00", "#777777")
INK = "#111111"
_WIDTH, _HEIGHT = 480, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 22, 10, 44
_GRID = "#e4e4e4"


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    dots: bool = True
    dashed: bool = False

    def points(self) -> list[tuple[float, float]]:
        return [(x, y) for x, y in zip(self.x, self.y, strict=True) if math.isfinite(x) and math.isfinite(y)]


@dataclass(frozen=True)
class Axis:
    title: str
    limits: tuple[float, float] | None = None  # fitted to the values if None
    log: bool = False
    percent: bool = False
    whole: bool = False  # ticks only at integers

    def fitted(self, values: Sequence[float]) -> "Axis":
        if self.limits is not None:
            return self
        scaled = [self._scaled(value) for value in values if math.isfinite(value) and (value > 0 or not self.log)]
        low, high = min(scaled, default=0), max(scaled, default=1)
        pad = (high - low) * 0.06 or max(abs(low) * 0.05, 0.01)
        return replace(self, limits=(10 ** (low - pad), 10 ** (high + pad)) if self.log else (low - pad, high + pad))

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        assert self.limits
        low, high = map(self._scaled, self.limits)
        return (self._scaled(value) - low) / (high - low)

    def ticks(self) -> Iterator[tuple[float, str]]:
        """The share and label of each round value on the axis."""
        assert self.limits
        low, high = self.limits
        if self.log:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            values = [m * 10.0**power for power in powers for m in ((1,) if high / low > 2000 else (1, 2, 5))]
        else:
            power = 10.0 ** math.floor(math.log10((high - low) / 6))
            step = max(next(m * power for m in (1, 2, 5, 10) if (high - low) / (m * power) <= 7), self.whole)
            values = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        for value in values:
            if -1e-9 <= (share := self.share(value)) <= 1 + 1e-9:
                yield share, f"{100 * value:,.6g}%" if self.percent else f"{value:,.7g}"

    def _scaled(self, value: float) -> float:
        return math.log10(max(value, 1e-300)) if self.log else value


def line_plot(title: str, series: Sequence[Series], x: Axis, y: Axis, *, diagonal: bool = False) -> Element:
    """Later series are drawn over earlier ones. Whatever lies past the limits is cut off."""
    points = [point for one in series for point in one.points()]
    x, y = x.fitted([point[0] for point in points]), y.fitted([point[1] for point in points])
    width, height = _WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
    area = element("svg", x=_LEFT, y=_TOP, width=width, height=height)

    def placed(one: Series) -> list[tuple[float, float]]:
        return [(x.share(a) * width, (1 - y.share(b)) * height) for a, b in one.points()]

    if diagonal and x.limits:
        area.append(_line(placed(Series("", x.limits, x.limits, INK)), "#999999", dashed=True, width=1))
    for one in series:
        marks = [element("circle", cx=a, cy=b, r=3 if len(one.x) > 1 else 5) for a, b in placed(one) if one.dots]
        line = _line(placed(one), one.colour, dashed=one.dashed)
        area.append(element("g", element("title", one.name), line, *marks, fill=one.colour))
    parts = _x_axis(x, _LEFT, _HEIGHT)
    for share, label in y.ticks():
        level = _TOP + (1 - share) * height
        parts.append(element("line", x1=_LEFT, x2=_LEFT + width, y1=level, y2=level, stroke=_GRID))
        parts.append(element("text", label, x=_LEFT - 6, y=level + 4, text_anchor="end"))
    upright = f"translate(12 {_TOP + height / 2}) rotate(-90)"
    parts.append(element("text", y.title, transform=upright, text_anchor="middle"))
    keys = [element("span", _swatch(one), one.name) for one in series]
    return _figure(title, [*parts, area], _HEIGHT, element("div", *keys, class_="legend"))


def interval_plot(title: str, rows: Sequence[tuple[str, Estimate, str]], x: Axis) -> Element:
    """A dot and its interval for each name, estimate and colour, beside a line at zero."""
    left, step = 124, 28
    width, height = _WIDTH - left - _RIGHT, _TOP + step * len(rows) + _BOTTOM
    x = x.fitted([0, *(value for _, one, _ in rows for value in (one.low, one.value, one.high))])
    zero = left + x.share(0) * width
    parts = [*_x_axis(x, left, height), _line([(zero, _TOP), (zero, height - _BOTTOM)], INK, width=1)]
    for index, (name, estimate, colour) in enumerate(rows):
        level = _TOP + step * (index + 0.5)
        low, middle, high = (left + x.share(value) * width for value in (estimate.low, estimate.value, estimate.high))
        short = name if len(name) <= 16 else name[:15] + "…"
        parts.append(element("text", short, x=left - 8, y=level + 4, text_anchor="end"))
        if math.isfinite(low + high):
            parts.append(_line([(low, level), (high, level)], colour))
        if math.isfinite(middle):
            hint = element("title", f"{name}: {percent(estimate.value)}")
            parts.append(element("circle", hint, cx=middle, cy=level, r=4.5, fill=colour))
    return _figure(title, parts, height)


def bar(share: float, colour: str) -> Element:
    """For a table cell: a bar that fills this share of its room."""
    length = 130 * float(np.clip(np.nan_to_num(share), 0, 1))
    return element("svg", element("rect", width=length, height=11, fill=colour), width=130, height=11)


def _figure(title: str, parts: Sequence[Element], height: float, *below: Element) -> Element:
    drawing = element("svg", *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title, class_="plot")
    return element("figure", element("figcaption", title), drawing, *below)


def _x_axis(axis: Axis, left: float, height: float) -> list[Element]:
    width, base = _WIDTH - left - _RIGHT, height - _BOTTOM
    parts = [element("text", axis.title, x=left + width / 2, y=height - 6, text_anchor="middle")]
    for share, label in axis.ticks():
        place = left + share * width
        parts.append(element("line", x1=place, x2=place, y1=_TOP, y2=base, stroke=_GRID))
        parts.append(element("text", label, x=place, y=base + 17, text_anchor="middle"))
    return [*parts, element("rect", x=left, y=_TOP, width=width, height=base - _TOP, fill="none", stroke="#aaaaaa")]


def _line(points: Sequence[tuple[float, float]], colour: str, *, dashed: bool = False, width: float = 1.8) -> Element:
    path, dashes = " ".join(f"{x:.1f},{y:.1f}" for x, y in points), "5 4" if dashed else "none"
    return element("polyline", points=path, fill="none", stroke=colour, stroke_width=width, stroke_dasharray=dashes)


def _swatch(one: Series) -> Element:
    mark = _line([(0, 5), (20, 5)], one.colour, dashed=one.dashed, width=3)
    if len(one.x) == 1:
        mark = element("circle", cx=10, cy=5, r=5, fill=one.colour)
    return element("svg", mark, width=20, height=10)
