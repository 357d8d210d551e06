"""Choose among the candidates for a model, and prove the choice with scores from the user's code."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from treelr_export._format import counted
from treelr_export.errors import ParityError, TreeLRError
from treelr_export.inert import inert_name
from treelr_export.readers.layout.candidates import candidates
from treelr_export.readers.layout.parts import Parts
from treelr_export.readers.layout.scoring import distance_from_reference, expect_failure, first_difference
from treelr_export.readers.options import ReadOptions, Sample
from treelr_export.readers.pipeline.assembly import Candidate
from treelr_export.readers.pipeline.introspect import name_of
from treelr_export.readers.pipeline.trace import MissingUnrecorded
from treelr_export.readers.source import Source

_N_COMMON_VALUES = 4  # of the sample, tried as the missing value


def select_unaided(choices: Sequence[Candidate]) -> Source:
    """The candidate that the model records or the user stated."""
    for candidate in choices:
        if candidate.certain and not candidate.assumptions:
            return _described(candidate, candidate.source)
    remedy = "Pass --data and --expect, with the scores that your own code gives for those rows"
    if possible := [candidate for candidate in choices if not candidate.assumptions]:
        shown = " or ".join(repr(candidate.layout) for candidate in possible[:4])
        raise TreeLRError(
            f"Cannot export without proof: the model does not record how its parts go together, which could be "
            f"{shown}. {remedy}, or state it with --layout."
        )
    assumption = min((candidate.assumptions for candidate in choices), key=len)[0]
    if assumption.code is None:
        other = "save only the parts that scoring uses"
    elif (inert_name(assumption.code) or "").startswith("__main__."):  # which --trust cannot import
        other = "call treelr_export.to_onnx(model) in the script that defines it"
    else:
        other = "pass --trust, to check against the model's predict_proba or predict"
    raise TreeLRError(f"Cannot export without proof: {assumption.text}. {remedy}; or {other}.")


def select_by_scores(parts: Parts, options: ReadOptions) -> Source:
    """The candidate that gives the expected scores."""
    sample, expect = options.sample, options.expect
    assert sample is not None and expect is not None
    failures: list[tuple[float, ParityError, Candidate]] = []
    for choices in _likeliest_first(parts, options):
        matching, unreadable = [], []
        for candidate in choices:
            try:
                failure = expect_failure(candidate.source, sample, expect)
            except TreeLRError as error:  # the sample may lack a column that only this layout reads
                unreadable.append(error)
                continue
            if failure is None:
                matching.append(candidate)
            else:
                failures.append((*failure, candidate))
        if not matching and not failures:
            raise unreadable[0]
        if matching:
            chosen = _only(matching, "--expect")
            source = chosen.source
            if parts.owner is not None:
                with suppress(TreeLRError):  # the scores suffice where the user's code cannot run on generated rows
                    source = select_by_owner([chosen], parts.owner, sample)
            checked_against = f"{source.checked_against}, and {counted(len(expect), 'score')} from your code (--expect)"
            return _described(chosen, replace(source, checked_against=checked_against))
    _, error_of_nearest, nearest = min(failures, key=lambda failure: failure[0])
    n_layouts = len({candidate.layout for _, _, candidate in failures if candidate.layout})
    if n_layouts < 2:
        raise error_of_nearest
    raise ParityError(
        f"{error_of_nearest} Of the {n_layouts} layouts tried, {nearest.layout!r} came nearest; "
        "--layout states another."
    )


def select_by_owner(choices: Sequence[Candidate], owner: object, sample: Sample | None) -> Source:
    """The candidate that the user's code agrees with, or else the nearest, for parity to show the worst row."""
    distances, failures = {}, []
    for candidate in choices:
        try:
            distances[candidate] = distance_from_reference(candidate.with_reference(owner), sample)
        except TreeLRError as error:
            failures.append(error)
    if not distances:
        raise TreeLRError(f"{failures[0]} Or pass --data and --expect, with scores from your own code.")
    matching = [candidate for candidate, distance in distances.items() if not distance]
    chosen = _only(matching, name_of(owner)) if matching else min(distances, key=distances.__getitem__)
    return _described(chosen, chosen.with_reference(owner))


def _likeliest_first(parts: Parts, options: ReadOptions) -> Iterator[list[Candidate]]:
    """The candidates as the model stands, and then those in which the trees lost their missing value."""
    try:
        choices = candidates(parts, options)
    except MissingUnrecorded:
        choices = [choice for value in (np.nan, 0.0) for choice in candidates(parts, replace(options, missing=value))]
    yield choices
    source, trace = choices[0].source, choices[0].trace
    ensembles = [source] if trace is None else [bound.ensemble for bound in trace.inputs.bound]
    takes_missing = all(ensemble.absent == "missing" for ensemble in ensembles)
    if options.sample is not None and options.missing is None and takes_missing and source.missing == "NaN":
        numbers = options.sample.rows(source.scorer.columns, source.named).numbers[:10_000]
        values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        common = values[np.argsort(-counts, kind="stable")[:_N_COMMON_VALUES]].tolist()
        others: list[Candidate] = []
        for value in dict.fromkeys([0.0, *common, *values[:1].tolist(), *values[-1:].tolist()]):
            with suppress(TreeLRError):
                others += candidates(parts, replace(options, missing=value))
        yield others


def _only(matching: Sequence[Candidate], proof: str) -> Candidate:
    other = first_difference([candidate.source for candidate in matching])
    if other is None:
        return matching[0]
    both = matching[0], matching[other]
    if both[0].layout == both[1].layout:
        flags = [f"--missing {candidate.missing:g}" for candidate in both]
    else:
        flags = [f"--layout {candidate.layout or 'leaves'!r}" for candidate in both]
    raise TreeLRError(
        f"Both {flags[0]} and {flags[1]} give the scores from {proof} on these rows, but they differ on others. "
        "Pass more varied rows, or the option that is right."
    )


def _described(candidate: Candidate, source: Source) -> Source:
    line = f"Layout: {candidate.layout}"
    if candidate.layout is None or line in source.description:
        return source
    return replace(source, description=(*source.description, line))
