"""From a fitted model to a graph that is proved to agree with it."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import onnx

from treelr_export._format import listing, size, titled
from treelr_export.data.atomic import write_bytes
from treelr_export.errors import ParityError, TreeLRError
from treelr_export.export import golden as golden_rows
from treelr_export.export.parity.bounds import ABSOLUTE
from treelr_export.export.parity.checker import Progress, RoundingError, check_parity
from treelr_export.export.parity.edge_rows import EdgeRows
from treelr_export.export.parity.report import Parity
from treelr_export.graph.build import build_model
from treelr_export.graph.metadata import GOLDEN_KEY, Signature, load_model
from treelr_export.kernel.leaf_finder import leaf_finder
from treelr_export.model.arrays import Dtype, round_down
from treelr_export.model.hash import model_hash
from treelr_export.model.prune import prune
from treelr_export.model.scorer import CategoryTerm, Scorer
from treelr_export.predictor.benchmark import Benchmark, glance
from treelr_export.predictor.engines import every_engine
from treelr_export.predictor.inspect import Interface
from treelr_export.readers.ensembles.thresholds import lost_categories
from treelr_export.readers.request import Given
from treelr_export.readers.source import Source

SOURCE_VERSION = 1  # of the `treelr.source` metadata


@dataclass(frozen=True, eq=False)
class Export:
    proto: onnx.ModelProto
    description: tuple[str, ...]
    missing: str
    parity: Parity
    n_nodes: tuple[int, int]  # as trained, and after pruning
    widened: bool  # float32 sums were not precise enough
    latency: Benchmark | None = None
    path: Path | None = None

    def timed(self) -> "Export":
        return replace(self, latency=glance(self.proto))

    def save(self, path: str | os.PathLike[str]) -> "Export":
        write_bytes(Path(path), self.proto.SerializeToString())
        return replace(self, path=Path(path))

    def __str__(self) -> str:
        found, (before, after) = list(self.description), self.n_nodes
        if after < before:
            found.append(f"pruned from {before:,} to {after:,} nodes, which changes no score")
        if self.widened:
            found.append("summed in higher precision, which is slower, because float32 came too near the parity bound")
        fields = [("Found", found), *Interface.of(self.proto).fields(), ("Missing", [self.missing])]
        fields += self.parity.fields()
        if self.latency:
            fields.append(("Latency", self.latency.brief()))
        n_bytes = size(self.proto.ByteSize())
        return titled([*fields, ("Wrote", [f"{self.path}, {n_bytes}"]) if self.path else ("Size", [n_bytes])])

    def to_dict(self) -> dict[str, Any]:
        return {
            "path": self.path and str(self.path),
            "size_bytes": self.proto.ByteSize(),
            "found": list(self.description),
            "missing": self.missing,
            "n_nodes": self.n_nodes[0],
            "n_nodes_pruned": self.n_nodes[0] - self.n_nodes[1],
            "widened": self.widened,
            **Interface.of(self.proto).to_dict(),
            "parity": self.parity.to_dict(),
            "latency": self.latency and self.latency.to_dict(),
        }


def export_model(
    model: Any,
    X: Any = None,
    *,
    expect: Any = None,
    dtype: Dtype | None = None,
    layout: str | None = None,
    missing: float | None = None,
    leaves: bool = False,
    margin: bool = False,
    plain: bool = False,
    trust: bool | None = None,
    golden: bool = True,
    header: bool | None = None,
    progress: Progress | None = None,
) -> Export:
    """`to_onnx`, with the report. Nothing is written."""
    if dtype not in (None, *get_args(Dtype)):
        raise TreeLRError(f"dtype is {dtype!r}, but it must be 'float32' or 'float64'.")
    report = progress or _silent
    report("Reading the model")
    source, given = Given(model, X, expect, layout, missing, trust, header).read()
    if dtype == "float32" and source.scorer.dtype != dtype:
        _check_labels_fit_float32(source.scorer)
    scorer = source.scorer if leaves else prune(source.scorer)
    edges = _edge_rows(source.scorer, dtype or scorer.dtype)
    golden_set = golden_rows.make_golden(edges) if golden else None
    metadata = _source_metadata(source)

    def attempt(scorer: Scorer, edges: EdgeRows, widened: bool) -> Export:
        report("Building the graph")
        options: dict[str, Any] = {
            "named": source.named,
            "extra_outputs": ["leaves"] * leaves + ["margin"] * margin,
            "plain": plain,
        }
        proto = build_model(scorer, dtype=edges.dtype, wide=widened, source=metadata, **options)
        if golden_set:
            proto.metadata_props.add(key=GOLDEN_KEY, value=golden_set.text)
        proto = onnx.load_from_string(proto.SerializeToString())  # what is checked is what a file would hold
        extra = [golden_set.matrix] if golden_set else []
        engines = every_engine(proto)
        parity = check_parity(source, engines, edges, given=given, extra=extra, progress=report)
        if golden_set:
            golden_set.check(engines)
        n_nodes = source.scorer.forest.n_nodes, scorer.forest.n_nodes
        return Export(proto, source.description, source.missing, parity, n_nodes, widened)

    def error_of(export: Export) -> float:
        return export.parity.worst_relative_error if scorer.classes is None else export.parity.worst_error

    quick = None
    with suppress(RoundingError):
        quick = attempt(scorer, edges, widened=False)
    # Past half the bound on the rows that were tried, other rows might pass it. Unless the error is the library's own.
    if quick and error_of(quick) <= ABSOLUTE / 2:
        return quick
    wide = attempt(scorer, _edge_rows(source.scorer, edges.dtype), widened=True)
    return quick if quick and error_of(wide) > error_of(quick) / 2 else wide


def to_onnx(
    model: Any,
    X: Any = None,
    *,
    expect: Any = None,
    dtype: Dtype | None = None,
    layout: str | None = None,
    missing: float | None = None,
    leaves: bool = False,
    margin: bool = False,
    plain: bool = False,
    trust: bool | None = None,
    golden: bool = True,
) -> onnx.ModelProto:
    """Export a fitted model as one ONNX graph. Raises `ParityError` unless the graph agrees with the model.

    Parameters
    ----------
    model
        An estimator, a Pipeline, a tuple, list or dict of fitted parts, or the paths of files that hold them.
    X
        Rows to check beside the generated ones: an array, a sparse matrix, a data frame, or the path of a table.
    expect
        The scores that your own code gives for `X`. They choose and prove a layout that the model does not record.
    dtype
        The type of the input `X`. The default is the one that the model compares in.
    layout
        How the head's columns are laid out where the model does not record it, such as "tree*31+leaf".
    missing
        The value that an XGBoost model was trained to treat as missing; 0 if it was fitted on sparse data.
    leaves, margin
        Add the output of that name.
    plain
        Write standard operators only, for runtimes other than onnxruntime.
    trust
        Whether the model's own code may run. By default that of objects in memory may, and that of files may not.
    golden
        Keep generated rows and their scores in the metadata, for a service to check at start-up.
    """
    known: dict[str, Any] = {"expect": expect, "layout": layout, "missing": missing, "trust": trust}
    return export_model(model, X, dtype=dtype, leaves=leaves, margin=margin, plain=plain, golden=golden, **known).proto


def verify(
    model: Any,
    onnx: Any,
    X: Any = None,
    *,
    expect: Any = None,
    layout: str | None = None,
    missing: float | None = None,
    trust: bool | None = None,
    header: bool | None = None,
    progress: Progress | None = None,
) -> Parity:
    """Check an exported file, proto or bytes against a model. Raises `ParityError` unless they agree.

    The other arguments are those of `to_onnx`.
    """
    proto = load_model(onnx)
    signature = Signature.of(proto)
    source, given = Given(model, X, expect, layout, missing, trust, header).read()
    _check_interface(signature, source.scorer)
    edges = _edge_rows(source.scorer, signature.dtype)
    same_model = signature.source.get("hash") == model_hash(source.scorer)
    other = "The file was exported from another model, or with another --layout or --missing"
    try:
        parity = check_parity(source, every_engine(proto), edges, given=given, progress=progress or _silent)
    except ParityError as error:
        raise ParityError(str(error) if same_model else f"{error}\n{other}.") from None
    if not same_model:  # the rows come from this model, so they could miss a split that only the other has
        raise ParityError(f"{other}, though they agree on the rows that were tried. Export this model again.")
    return parity


def _check_labels_fit_float32(scorer: Scorer) -> None:
    """A rounded number is still near its value, but a rounded label is another label."""
    terms = [term for term in scorer.terms if isinstance(term, CategoryTerm)]
    in_terms = [term.column for term in terms if (round_down(term.categories, "float32") != term.categories).any()]
    if lost := [*lost_categories(scorer.forest), *in_terms]:
        raise TreeLRError(
            f"Column {scorer.columns[lost[0]].name!r} has category labels that float32 cannot hold. "
            "Leave out --dtype float32."
        )


def _check_interface(signature: Signature, scorer: Scorer) -> None:
    model_and_file: dict[str, tuple[list[Any], list[Any]]] = {
        "columns": ([column.name for column in scorer.columns], list(signature.names)),
        "text columns": (sorted(c.name for c in scorer.columns if c.is_text), sorted(signature.text)),
        "classes": (list(scorer.classes or ()), list(signature.classes or ())),
    }
    for what, (ours, theirs) in model_and_file.items():
        if ours != theirs:
            first = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
            where = (
                "" if first is None else f" They first differ in place {first + 1}: {theirs[first]!r}, {ours[first]!r}."
            )
            raise ParityError(
                f"The file has other {what} than the model: {listing(theirs) or 'none'} against "
                f"{listing(ours) or 'none'}.{where} Check that it was exported from this model."
            )


def _edge_rows(scorer: Scorer, dtype: Dtype) -> EdgeRows:
    return EdgeRows(scorer, dtype, find_leaves=leaf_finder(scorer.forest, len(scorer.columns)))


def _source_metadata(source: Source) -> dict[str, Any]:
    """Nothing in it depends on when, where or with which rows the model was exported."""
    return {
        "version": SOURCE_VERSION,
        "hash": model_hash(source.scorer),
        "found": list(source.description),
        "libraries": dict(sorted({**source.libraries, "treelr-export": version("treelr-export")}.items())),
        "missing": source.missing,
        "absent": source.absent,
        "judged_by": source.checked_against,
    }


def _silent(_: str) -> None:
    pass
