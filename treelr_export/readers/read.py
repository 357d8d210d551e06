"""From whatever the user saved to a `Source`. A layout is read, stated or proved against scores, never guessed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from treelr_export._format import counted
from treelr_export.errors import ParityError, TreeLRError, damaged
from treelr_export.inert import inert_name
from treelr_export.model.arrays import Array
from treelr_export.readers.evidence import Sample
from treelr_export.readers.layout.parts import Parts, find_parts
from treelr_export.readers.layout.select import agrees_with_judge, expect_failure, first_difference
from treelr_export.readers.layout.spec import Layout, parse_layout
from treelr_export.readers.pipeline.assembly import ensemble_source
from treelr_export.readers.pipeline.introspect import contents, library_of, name_of, trees_in
from treelr_export.readers.pipeline.trace import MissingUnrecorded, Stated
from treelr_export.readers.readings import Candidate, candidates
from treelr_export.readers.source import Source

__all__ = ["ensemble_source", "read_model"]

_MARKERS_TRIED = 4


def read_model(
    model: Any,
    *,
    sample: Sample | None = None,
    expect: Array | None = None,
    layout: str | None = None,
    missing: float | None = None,
    trust: bool = False,
) -> Source:
    """Read an estimator, a Pipeline, or a tuple, list, dict or object of the user's own that holds fitted parts.

    `expect` holds scores from the user's code for every row of `sample`, and is always checked. `trust` lets an
    object of the user's own be the judge. Either proves what the model does not record, and `layout` and `missing`
    state it.
    """
    if expect is not None and sample is None:
        raise TreeLRError("--expect holds the scores of some rows. Pass those rows with --data.")
    pieces = None if layout is None else parse_layout(layout)
    with _reading(model):
        parts = find_parts(model)
        owner = parts.owner if trust and _can_predict(parts.owner) else None
        if sample is not None and expect is not None:
            return _proved_by_scores(parts, pieces, Stated(sample, missing), expect, owner)
        found = candidates(parts, pieces, Stated(sample, missing))
        if owner is not None:
            return _proved_by_owner(found, owner, sample)
        certain = [candidate for candidate in found if candidate.certain and not candidate.doubts]
        if not certain:
            raise _unproved(found)
        return _described(certain[0], certain[0].assembly.source)


def _proved_by_scores(parts: Parts, layout: Layout | None, given: Stated, expect: Array, owner: Any) -> Source:
    sample = given.sample
    assert sample is not None
    failures: list[tuple[float, ParityError, Candidate]] = []
    for found in _rounds(parts, layout, given):
        fitting, unreadable = [], []
        for candidate in found:
            try:
                failure = expect_failure(candidate.assembly.source, sample, expect)
            except TreeLRError as error:  # the sample may lack a column that only this layout reads
                unreadable.append(error)
                continue
            if failure is None:
                fitting.append(candidate)
            else:
                failures.append((*failure, candidate))
        if not fitting and not failures:
            raise unreadable[0]
        if fitting:
            chosen = _only(fitting, "--expect")
            source = chosen.assembly.source
            with suppress(TreeLRError):  # the scores suffice where the user's code cannot run on made rows
                source = source if owner is None else _proved_by_owner([chosen], owner, sample)
            checked_against = f"{source.checked_against}, and {counted(len(expect), 'score')} from your code (--expect)"
            return _described(chosen, replace(source, checked_against=checked_against))
    _, worst, nearest = min(failures, key=lambda failure: failure[0])
    tried = list(dict.fromkeys(candidate.layout for _, _, candidate in failures if candidate.layout))
    if len(tried) < 2:
        raise worst
    raise ParityError(
        f"{worst} Of the {len(tried)} layouts tried, {nearest.layout!r} came nearest; --layout states another."
    )


def _rounds(parts: Parts, layout: Layout | None, given: Stated) -> Iterator[list[Candidate]]:
    """The readings as the model stands, and then those in which XGBoost lost its value for missing."""
    try:
        found = candidates(parts, layout, given)
    except MissingUnrecorded:
        found = [c for marker in (np.nan, 0.0) for c in candidates(parts, layout, Stated(given.sample, marker))]
    yield found
    source = found[0].assembly.source
    only_xgboost = all(library_of(trees) == "xgboost" for trees in trees_in(parts.trees))
    if given.sample is not None and given.missing is None and only_xgboost and source.missing == "NaN":
        numbers = given.sample.rows(source.scorer.columns, source.named).numbers[:10_000]
        values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        common = values[np.argsort(-counts, kind="stable")[:_MARKERS_TRIED]].tolist()
        others: list[Candidate] = []
        for marker in dict.fromkeys([0.0, *common, *values[:1].tolist(), *values[-1:].tolist()]):
            with suppress(TreeLRError):
                others += candidates(parts, layout, Stated(given.sample, marker))
        yield others


def _proved_by_owner(found: Sequence[Candidate], owner: Any, sample: Sample | None) -> Source:
    """The reading that the user's own code agrees with, or else the nearest, for parity to show the worst row."""
    distances, failures = {}, []
    for candidate in found:
        try:
            distances[candidate] = agrees_with_judge(candidate.assembly.judged_by_owner(owner), sample)
        except TreeLRError as error:
            failures.append(error)
    if not distances:
        raise TreeLRError(f"{failures[0]} Or pass --data and --expect, with scores from your own code.")
    fitting = [candidate for candidate, distance in distances.items() if not distance]
    chosen = _only(fitting, name_of(owner)) if fitting else min(distances, key=distances.__getitem__)
    return _described(chosen, chosen.assembly.judged_by_owner(owner))


def _only(fitting: Sequence[Candidate], proof: str) -> Candidate:
    other = first_difference([candidate.assembly.source for candidate in fitting])
    if other is None:
        return fitting[0]
    both = fitting[0], fitting[other]
    if both[0].layout == both[1].layout:
        choices = [f"--missing {candidate.missing:g}" for candidate in both]
    else:
        choices = [f"--layout {candidate.layout or 'leaves'!r}" for candidate in both]
    raise TreeLRError(
        f"Both {choices[0]} and {choices[1]} give the scores from {proof} on these rows, but they differ on others. "
        "Pass more varied rows, or the option that is right."
    )


def _described(candidate: Candidate, source: Source) -> Source:
    line = f"Layout: {candidate.layout}"
    return (
        source
        if candidate.layout is None or line in source.description
        else replace(source, description=(*source.description, line))
    )


def _unproved(found: Sequence[Candidate]) -> TreeLRError:
    remedy = "Pass --data and --expect, with the scores that your own code gives for those rows"
    if clear := [candidate for candidate in found if not candidate.doubts]:
        shown = " or ".join(repr(candidate.layout) for candidate in clear[:4])
        return TreeLRError(
            f"Cannot export without proof: the model does not record how its parts go together, which could be "
            f"{shown}. {remedy}, or state it with --layout."
        )
    doubt = min((candidate.doubts for candidate in found), key=len)[0]
    if doubt.code is None:
        other = "save only the parts that scoring uses"
    elif (inert_name(doubt.code) or "").startswith("__main__."):  # which --trust cannot import
        other = "call treelr_export.to_onnx(model) in the script that defines it"
    else:
        other = "pass --trust, so that the model's own predict_proba or predict is the judge"
    return TreeLRError(f"Cannot export without proof: {doubt.text}. {remedy}; or {other}.")


def _can_predict(owner: Any) -> bool:
    runs = owner is not None and all(
        inert_name(item) is None for item in [owner, *contents(getattr(owner, "__dict__", {}))]
    )
    return runs and (hasattr(owner, "predict_proba") or hasattr(owner, "predict"))


@contextmanager
def _reading(model: Any) -> Iterator[None]:
    """A loaded object can hold anything in any attribute, or come from a version that names them otherwise."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        if isinstance(error, TreeLRError):
            raise
        cause = str(error).partition("\n")[0][:200]
        raise damaged(f"its {name_of(model)} cannot be read ({type(error).__name__}: {cause})") from error
