"""Exported models with rows at their edges, and their training libraries' scores for those rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from tests.embedding.toolchain import events, run, write_rows
from treelr_export import TreeLRClassifier, to_onnx
from treelr_export.export.parity.edge_rows import edge_rows
from treelr_export.graph.metadata import Signature
from treelr_export.kernel import format as fmt
from treelr_export.kernel.packing import engines_of, forcing
from treelr_export.model.columns import Rows
from treelr_export.readers.read import read_model

SITES = ["plain", "Köln", "東京", "🙂", "🙃", "a🇩🇪b", "two words", "plain\0ly"]
USERS = [str(user) for user in (0, 7, -7, 2**53, 2**53 + 1, -(2**53), -(2**53) - 1, 2**63 - 2, 2**63 - 1, 2 - 2**63)]
SLOTS = ["1", "2", "3", "-1"]
N_ROWS = 900


@dataclass(frozen=True)
class Case:
    model: Path
    table: Path
    rows: Rows
    expected: np.ndarray

    def check(self, scores):
        scores = np.loadtxt(scores, ndmin=2) if isinstance(scores, Path) else scores
        assert np.isfinite(self.expected).all() and scores.shape == self.expected.shape
        np.testing.assert_allclose(scores, self.expected, rtol=0, atol=1e-5)


def clicks(seed, n_rows=3000):
    """Each category of `site` has its own effect, so a mangled one changes the score."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=["age", "größe", "bid", "price"])
    site = rng.integers(len(SITES), size=n_rows)
    signal = X["age"] * X["bid"] + np.sin(2 * X["price"]) + X["größe"] + np.cos(2.0 * site) * 2
    return X.mask(rng.random(X.shape) < 0.1).assign(site=np.array(SITES)[site]), signal + rng.logistic(size=n_rows)


def with_missing_values():
    X, signal = clicks(0)
    X, y = X.drop(columns="site"), signal > 0
    trees = XGBClassifier(n_estimators=40, max_depth=4, n_jobs=1).fit(X, y)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(trees.apply(X))
    return trees, encoder, LogisticRegression(C=0.05).fit(encoder.transform(trees.apply(X)), y)


def with_categories(seed=0, order=slice(None)):
    from lightgbm import LGBMClassifier

    X, signal = clicks(seed)
    X, y = X.astype({"site": "category"}).iloc[:, order], np.array(["lo", "mid", "🔥"])[np.digitize(signal, [-1, 1])]
    return LGBMClassifier(n_estimators=8, num_leaves=16, min_data_per_group=10, n_jobs=1, verbose=-1).fit(X, y)


def with_ids():
    X, signal = clicks(0)
    trees = XGBClassifier(n_estimators=10, max_depth=3, n_jobs=1)
    return TreeLRClassifier(trees, head="l2", ids=["site"], n_jobs=1).fit(X, (signal > 0).astype(int).rename("click"))


def id_clicks(users=USERS, n_rows=4000):
    """Each user, slot and site has its own effect, and so has a missing one."""
    X, signal = clicks(0, n_rows)
    rng = np.random.default_rng(1)
    for name, ids in {"user": users, "slot": SLOTS}.items():
        which = rng.integers(len(ids) + 1, size=n_rows)
        X[name], signal = np.array([*ids, None], object)[which], signal + 2 * np.cos(2.4 * which)
    return X[["user", "age", "site", "bid", "slot"]], (signal > 0).astype(int)


def with_integer_ids(users=USERS, columns=slice(None)):
    X, y = id_clicks(users)
    trees = XGBClassifier(n_estimators=10, max_depth=3, n_jobs=1)
    return TreeLRClassifier(trees, head="l2", ids=["user", "slot"], n_jobs=1).fit(X.loc[:, columns], y)


def deep_regressor():
    X, signal = clicks(0, 600)
    return RandomForestRegressor(4, random_state=0).fit(X.drop(columns="site"), signal / 4)


def make_case(model, folder, name, **options):
    source, proto = read_model(model), to_onnx(model, **options)
    rows, signature = edge_rows(source.scorer), Signature.of(proto)
    rows = rows[np.resize(np.random.default_rng(0).permutation(np.flatnonzero(source.reference(rows).scored)), N_ROWS)]
    columns = dict(zip(signature.text + signature.numeric, [*rows.text.T, *rows.numbers.T], strict=True))
    case = Case(folder / f"{name}.onnx", folder / f"{name}.tsv", rows, source.reference(rows).scores)
    onnx.save(proto, case.model)
    write_rows(case.table, columns)
    return case


def on_each_engine(case):
    """Copies of the file whose kernel tables run one engine whatever the batch size."""
    proto = onnx.load(case.model)
    (name,) = (node.input[1] for node in proto.graph.node if node.domain == fmt.DOMAIN)
    (tensor,) = (tensor for tensor in proto.graph.initializer if tensor.name == name)
    tables, copies = onnx.numpy_helper.to_array(tensor), {}
    for engine in engines_of(tables):
        tensor.raw_data = forcing(tables, engine).tobytes()
        copies[engine] = Case(case.model.with_suffix(f".{engine}.onnx"), case.table, case.rows, case.expected)
        onnx.save(proto, copies[engine].model)
    return copies


def check_driver(driver, kernel, cases, folder):
    """Score every case in one process, and compare."""
    outputs = [folder / f"{case.model.stem}.scores" for case in cases]
    files = [path for case, output in zip(cases, outputs, strict=True) for path in (case.model, case.table, output)]
    engines = [event["engine"] for event in events(run(*driver, "score", kernel, *files).stdout)]
    assert engines == ["kernel" if kernel else "onnxruntime"] * len(cases)
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)
