"""A table with awkward spellings scores alike through every reader and container, or is refused."""

import pickle
import re
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
from treelr_export.cli.main import run

from tests.releases import has
from treelr_export import Predictor, TreeLRClassifier, TreeLRError, TreeLRRegressor, to_onnx
from treelr_export.batch import score_file
from treelr_export.data.tables import open_table

N_ROWS = 300
SPELLINGS = {
    "work": [" Private", "Private ", " State-gov", " ?", "Z\u00fcrich", "Zu\u0308rich", "none", "None"],
    "hour": ["00", "02", "09", "10", "23"],
    "zip": ["01234", "00501", "90210", "", "NA"],
    "version": ["1.50", "2.0", "1e5", "0.25"],
    "flag": ["TRUE", "FALSE", ""],
    "outcome": ["unknown", "Unknown", "failure"],
    "amount": [" 5", "?", "1.5", "-2", "1e1", "N/A"],
}
LOST_BY_PANDAS = {"code": ["2", "02", "3"], "hex": ["0e123456", "0e654321", "12345678"]}


def containers(frame):
    yield frame
    if has("pandas", "3") or not any(isinstance(dtype, pd.ArrowDtype) for dtype in frame.dtypes):  # pandas 2 may raise
        yield frame.iloc[:, ::-1].astype("category")
    yield frame.to_dict("records")
    yield frame.to_dict("list")
    yield list(frame.itertuples())
    yield [row for _, row in frame.iterrows()]
    yield frame.to_numpy(object)


def scores_of_file(onnx, path):
    score_file(onnx, path, "scores.parquet")
    return pd.read_parquet("scores.parquet").probability_1.to_numpy()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("seed, lost", [(0, None), (1, None), (2, "code"), (3, "hex")])
def test_every_route_gives_the_scores_of_the_training_file(seed, lost, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(seed)
    spellings = SPELLINGS | ({lost: LOST_BY_PANDAS[lost]} if lost else {})
    codes = {name: rng.integers(len(cells), size=N_ROWS) for name, cells in spellings.items()}
    table = pd.DataFrame({name: np.array(spellings[name], object)[codes[name]] for name in rng.permutation([*codes])})
    table.loc[0, ["work", "outcome", "hour"]] = "PRIVATE", "UNKNOWN", "2"  # too rare to be categories
    margin = sum(rng.normal(size=10)[column] for column in codes.values())
    table.assign(y=(margin > np.median(margin)).astype(int)).to_csv("train.csv", index=False)
    table.to_csv("rows.csv", index=False)
    ids = [word for name in ("version", lost) if name for word in ("--ids", name)]
    assert run(["train", "train.csv", "--target", "y", *ids, "--threads", "1", "-o", "m.pkl"]) == 0
    model = pickle.loads((tmp_path / "m.pkl").read_bytes())
    plain = to_onnx(model, plain=True)
    expected = scores_of_file("m.onnx", "rows.csv")
    assert len(np.unique(expected)) > N_ROWS / 3

    as_text = [
        *containers(pd.read_csv("rows.csv", dtype=str)),
        *containers(pd.read_csv("rows.csv", dtype=str, keep_default_na=False)),
        pl.read_csv("rows.csv", infer_schema=False),
    ]
    inferred, frame = [pl.read_csv("rows.csv"), pyarrow.csv.read_csv("rows.csv")], pd.read_csv("rows.csv")
    kept_text = lost and pd.api.types.is_string_dtype(frame[lost])  # as pandas 2 does with a huge exponent
    (as_text if kept_text else inferred).extend(containers(frame))
    for scorer in (Predictor("m.onnx"), Predictor(plain), model):
        for X in as_text if lost else as_text + inferred:
            np.testing.assert_allclose(scorer.predict_proba(X)[:, 1], expected, atol=1e-6)
        for X in inferred if lost else ():
            with pytest.raises(TreeLRError, match=f"Column '{lost}' holds"):
                scorer.predict_proba(X)
    pd.read_csv("rows.csv", dtype={lost: str}).to_parquet("rows.parquet")
    np.testing.assert_allclose(scores_of_file(plain, "rows.csv"), expected, atol=1e-6)
    for onnx in ("m.onnx", plain):
        np.testing.assert_allclose(scores_of_file(onnx, "rows.parquet"), expected, atol=1e-6)


POOLS = [
    *SPELLINGS.values(),
    *LOST_BY_PANDAS.values(),
    ["true", "TRUE", "False", "0", "1"],
    ["NA", "null", "EU", "", "nan"],
    ["1.1", "1.10", "1", "1.0", "+1"],
    ["9007199254740993", "9007199254740992", "18446744073709551615", "-1", ""],
    ["2024-01-31", "12:30", "a,b", 'say "a"', " ", "\u00a0x"],
]
READERS = {
    "pandas": pd.read_csv,
    "pandas, nullable": lambda path: pd.read_csv(path, dtype_backend="numpy_nullable"),
    "pandas, Arrow": lambda path: pd.read_csv(path, dtype_backend="pyarrow"),
    "polars": lambda path: pl.read_csv(path, infer_schema_length=None),
    "Arrow": pyarrow.csv.read_csv,
}


def random_table(rng):
    """Columns of cells drawn from one or two pools each, and a target that depends on every spelling."""
    columns, margin = {}, 0
    for name in "abc":
        cells = [cell for pool in rng.choice(len(POOLS), rng.integers(1, 3)) for cell in POOLS[pool]]
        cells = rng.choice(cells, rng.integers(2, 5))
        codes = rng.integers(len(cells), size=60)
        columns[name], margin = cells[codes].tolist(), margin + rng.normal(size=4)[codes]
    return pd.DataFrame(columns).assign(x=rng.normal(size=60).round(2)), margin


def routes(onnx, model):
    """Functions that each score rows.csv, by name."""
    predictor = Predictor(onnx)

    def of_file(path, write=lambda path: None):
        write(path)
        score_file(onnx, path, "scores.parquet")
        return pd.read_parquet("scores.parquet").prediction

    yield "predict", partial(of_file, "rows.csv")
    for name, read in READERS.items():
        table = read("rows.csv")
        is_pandas = isinstance(table, pd.DataFrame)
        for X in containers(table) if is_pandas else [table, pl.DataFrame(table).to_dicts()]:
            has_dicts = isinstance(X[0] if isinstance(X, list) else X, dict)
            yield f"{name}, {'dicts' if has_dicts else type(X).__name__}", partial(predictor.predict, X)
        yield f"{name}, estimator", partial(model.predict, table)
        write = table.to_parquet if is_pandas else pl.DataFrame(table).write_parquet
        yield f"{name}, Parquet", partial(of_file, "rows.parquet", write)
    yield "JSON Lines", partial(of_file, "rows.jsonl", READERS["polars"]("rows.csv").write_ndjson)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_table_scores_alike_or_is_refused(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, y = random_table(np.random.default_rng(seed))
    table.to_csv("rows.csv", index=False)
    # Odd seeds train on the cells as typed, and even ones on what `train` reads.
    X = table if seed % 2 else open_table("rows.csv").read(labels=dict.fromkeys("abc", ()))
    model = TreeLRRegressor("none", C=1, ids=["a", "b", "c"], keep=True).fit(X, y)
    expected = model.predict(X)
    could_be_null = table.isin(["NA", "N/A", "null", "nan", "None"]).any(axis=1).to_numpy() & bool(seed % 2)
    for name, score in routes(to_onnx(model), model):
        try:
            scores = np.asarray(score())
        except TreeLRError:
            assert name != "predict"
            continue
        # A null is always missing, so a category such as NA is gone once another program has stored it as one.
        stores_nulls = re.match("Arrow|pandas.*Parquet|pandas, .*, dicts|pandas, Arrow, (list|ndarray)", name)
        rows = ~could_be_null if stores_nulls else slice(None)
        np.testing.assert_allclose(scores[rows], expected[rows], atol=1e-5, err_msg=name)


def test_a_boolean_is_refused_where_it_could_have_been_a_digit():
    model = TreeLRRegressor("none").fit(pd.DataFrame({"flag": ["1", "TRUE"] * 10}), [0, 1] * 10)
    with pytest.raises(TreeLRError, match="has lost the spelling"):
        model.predict(pyarrow.csv.read_csv(pyarrow.py_buffer(b"flag\n1\nTRUE\n")))


def test_a_nullable_integer_is_refused_where_it_could_have_been_the_category_na():
    model = TreeLRRegressor("none").fit(pd.DataFrame({"zip": ["1", "NA"] * 10}), [0, 1] * 10)
    with pytest.raises(TreeLRError, match="keep_default_na=False"):
        model.predict(pd.DataFrame({"zip": pd.array([1, None], "Int64")}))


def test_updates_follow_the_rule_for_trained_and_learned_categories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)

    def clicks(hours):
        hour = rng.choice(hours, 600)
        return pd.DataFrame({"hour": hour, "y": (rng.random(600) < np.where(hour > "05", 0.8, 0.2)).astype(int)})

    first, second, third = clicks(["02", "09"]), clicks(["02", "09", "07"]), clicks(["02", "09", "07"])
    model = TreeLRClassifier(n_jobs=1).fit(first[["hour"]], first.y).partial_fit(second[["hour"]], second.y)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(model))
    scores = []
    for index, rows in enumerate([third, third.astype(int)]):
        rows.to_parquet("rows.parquet")
        assert run(["update", "m.pkl", "rows.parquet", "--target", "y", "-o", f"{index}.pkl", "--force"]) == 0
        fitted = pickle.loads(pickle.dumps(model)).partial_fit(rows[["hour"]], rows.y)
        for scorer in (Predictor(f"{index}.onnx"), fitted):
            scores.append(scorer.predict_proba([{"hour": hour} for hour in rows.hour]))
    np.testing.assert_allclose(scores, [scores[0]] * 4, atol=1e-6)
