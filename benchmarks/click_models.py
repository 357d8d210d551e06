"""Whole click models from raw categories: `Predictor` on each kind of table, beside its trees alone and the peers.

No peer has category look-ups or terms, so its time is that of the quickest of several ways to do those in Python, plus
that of its trees on a ready array. The two are timed apart, which favours the peer.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import datasets
from benchmarks.clock import batches, markdown, us_a_call
from benchmarks.peers import OURS, fastest_peer, race
from benchmarks.rivals import rivals
from benchmarks.shapes import Case, parser
from treelr_export import Predictor, TreeLRClassifier
from treelr_export.data.frames import to_rows
from treelr_export.graph.build import build_model
from treelr_export.model import evaluate
from treelr_export.model.columns import UNSEEN, Column, encode
from treelr_export.model.row_plan import inputs_of, plan_rows
from treelr_export.model.scorer import CategoryTerm, Scorer
from treelr_export.predictor.engines import open_session
from treelr_export.readers.read import read_model
from treelr_export.readers.source import ReferenceOutput

MILLION, BATCH = "million", 1024
TABLES: dict[str, Callable[[pd.DataFrame], Any]] = {
    "Arrow": lambda frame: pa.table(frame).replace_schema_metadata(),
    "polars": pl.from_pandas,
    "pandas": lambda frame: frame,
}


def default_model(name: str, data: Path, work: Path) -> tuple[Any, pd.DataFrame, Any]:
    """`TreeLRClassifier` with its defaults, and the rows, shuffled. Avazu's columns are all IDs."""
    frame, y = datasets.load(name, data)
    frame = frame.drop(columns=["id", "hour"], errors="ignore")
    path = work / f"default_{name}.pkl"
    if not path.exists():
        work.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(TreeLRClassifier(ids=list(frame) if name == "avazu" else None).fit(frame, y)))
    order = np.random.default_rng(0).permutation(len(y))
    return pickle.loads(path.read_bytes()), frame.iloc[order].reset_index(drop=True), y[order]


def with_a_million_ids(scorer: Scorer, frame: pd.DataFrame) -> tuple[Scorer, pd.DataFrame]:
    """One more column, drawn evenly from a million IDs, so that most look-ups miss the CPU's caches."""
    rng, n_ids = np.random.default_rng(0), 1_000_000
    ids = np.array([f"{number:012x}" for number in rng.choice(2**48, n_ids, replace=False)], object)
    term = CategoryTerm(len(scorer.columns), np.arange(1.0 * n_ids), rng.normal(0, 0.1, (n_ids, 1)), *np.zeros((2, 1)))
    frame = frame.iloc[np.arange(200 * BATCH) % len(frame)].reset_index(drop=True)
    frame["user"] = pd.Series(rng.choice(ids, len(frame)), dtype="str")
    return replace(scorer, columns=(*scorer.columns, Column("user", tuple(ids))), terms=(*scorer.terms, term)), frame


class PeerFront:
    """Look-ups and terms as a careful user would write them. Each way gives the trees' matrix and the terms' sum."""

    def __init__(self, scorer: Scorer) -> None:
        plan, self.n_columns = plan_rows(scorer, inputs_of(scorer.columns, int_ids=False)), len(scorer.columns)
        index = {column.name: at for at, column in enumerate(scorer.columns)}
        self.numeric = [(index[column.name], column.name) for column in scorer.columns if not column.is_text]
        self.text = []
        for read in (read for read in plan.columns if read.column.is_text):
            keys = [*read.column.categories, None]
            weights = np.zeros(len(keys) + 1) if read.weights is None else read.weights[:, 0]
            codes = np.r_[: read.n_categories, np.nan, np.nan]  # the trees treat an unseen category as missing
            pairs = list(zip(codes.tolist(), weights.tolist(), strict=True))
            tables = dict(zip(keys, range(len(keys)), strict=True)), pa.array(keys, pa.large_string())
            by_key = dict(zip(keys, pairs, strict=False))
            self.text.append((index[read.column.name], read.column.name, *tables, codes, weights, by_key, pairs[-1]))
        terms = [term for read in plan.columns for term in read.number_terms]
        self.term_columns = np.array([term.column for term in terms], int)
        self.low, self.high = np.array([term.bounds for term in terms]).reshape(-1, 2).T
        self.weights, self.if_missing = (
            np.array([getattr(t, name)[0] for t in terms]) for name in ("weights", "if_missing")
        )

    def from_dict(self, row: dict[str, Any]) -> tuple[Any, Any]:
        values, total = [np.nan] * self.n_columns, 0.0
        for at, name in self.numeric:
            values[at] = row[name]
        for at, name, _, _, _, _, by_key, unseen in self.text:
            values[at], weight = by_key.get(row[name], unseen)
            total += weight
        return self._with_number_terms(np.array([values], np.float32), total)

    def from_arrow(self, table: pa.Table) -> tuple[Any, Any]:
        """`index_in` builds its hash table on each call, so a long list of categories is kept in a dict."""
        matrix, total = np.empty((len(table), self.n_columns), np.float32, order="F"), np.zeros(len(table))
        for at, name in self.numeric:
            matrix[:, at] = table[name].to_numpy()
        for at, name, indices, keys, codes, weights, _, _ in self.text:
            if len(keys) < 2 * len(table):
                found = pc.index_in(table[name], keys).fill_null(len(keys)).to_numpy()
            else:
                found = np.fromiter(map(indices.get, table[name].to_numpy(), repeat(len(keys))), np.intp, len(table))
            matrix[:, at] = codes[found]
            total += weights[found]
        return self._with_number_terms(matrix, total)

    def _with_number_terms(self, matrix: Any, total: Any) -> tuple[Any, Any]:
        if not len(self.weights):
            return matrix, total
        x = matrix[:, self.term_columns]
        added = np.where(x == x, np.minimum(np.maximum(x, self.low), self.high) * self.weights, self.if_missing)
        return matrix, total + added.sum(axis=1)


def measure(name: str, source: Any, frame: pd.DataFrame, y: Any, options: Any) -> Iterator[list[object]]:
    scorer, proto = source.scorer, build_model(source.scorer, dtype="float32", source={})
    predictor, front, session = Predictor(proto), PeerFront(scorer), open_session(proto)
    signature, bare = predictor.signature, replace(scorer, terms=())
    rows = to_rows(frame[:16_384], names=signature.names, text=signature.text, columns=scorer.columns)
    matrix = encode(scorer.columns, rows).astype(np.float32)
    expected = evaluate.scores(scorer, matrix[:BATCH].astype(float))
    matrix[(matrix == UNSEEN) & [column.is_text for column in scorer.columns]] = np.nan
    records = TABLES["Arrow"](frame[: 200_000 if name == MILLION else 16_384]).to_pylist()
    tables = {
        kind: [make(part.reset_index(drop=True)) for part in batches(frame, BATCH)] for kind, make in TABLES.items()
    }
    for X in (records[:BATCH], *(parts[0] for parts in tables.values())):
        np.testing.assert_allclose(predictor.predict_proba(X), expected, atol=1e-5)
    for found, total in (front.from_arrow(tables["Arrow"][0]), front.from_dict(records[0])):
        margins = evaluate.margins(bare, found.astype(float)) + np.reshape(total, (-1, 1))
        np.testing.assert_allclose(evaluate.apply_link(scorer.link, margins), expected[: len(found)], atol=1e-5)

    def reference(rows: Any) -> ReferenceOutput:
        return ReferenceOutput(evaluate.scores(bare, rows.numbers.astype(float)), None, *np.ones((2, len(rows)), bool))

    trees = Case(name, None, matrix, np.resize(y, len(matrix)), options.work / f"default_{name}")
    trees.folder.mkdir(exist_ok=True)
    numeric = replace(bare, columns=tuple(Column(column.name) for column in scorer.columns))
    trees.source = replace(source, scorer=numeric, reference=reference)
    peers = race(trees, [] if options.no_peers else list(rivals(trees)), (1, BATCH), options.seconds)
    alone = Predictor(trees.graph()).predict_proba
    for size, inputs, prepare in ((1, {"one dict": records}, front.from_dict), (BATCH, tables, front.from_arrow)):
        calls = {kind: (predictor.predict_proba, parts) for kind, parts in inputs.items()}
        calls |= {"trees": (alone, batches(matrix, size)), "front": (prepare, next(iter(inputs.values())))}
        feeds = [signature.feed(rows[start : start + size]) for start in range(0, min(len(rows) - size, 4096), size)]
        calls["stock"] = (lambda feed: session.run(["probabilities"], feed), feeds)
        ns = {kind: time * 1e3 / size for kind, time in us_a_call(calls, options.seconds).items()}
        peer = OURS if options.no_peers else fastest_peer(peers[size])
        for kind in inputs:
            lead = f"{(ns['front'] + peers[size][peer]) / ns[kind]:.1f}x {peer}"
            yield [name, size, kind, ns[kind], ns["trees"], f"{ns[kind] / ns['trees']:.1f}x", lead, ns["stock"]]


def main() -> None:
    arguments = parser(__doc__, f"criteo,avazu,adult,{MILLION}")
    arguments.add_argument("--no-peers", action="store_true", help="put our own trees in the peers' place")
    options, lines = arguments.parse_args(), []
    for name in options.sets:
        model, frame, y = default_model("criteo" if name == MILLION else name, options.data, options.work)
        source = read_model(model)
        if name == MILLION:
            scorer, frame = with_a_million_ids(source.scorer, frame)
            source = replace(source, scorer=scorer)
        lines += measure(name, source, frame, y, options)
    titles = ["Model", "Batch", "Input", "ns a row", "Trees alone", "Over the trees", "Against the fastest peer"]
    print(markdown([*titles, "Stock onnxruntime"], lines))


if __name__ == "__main__":
    main()
