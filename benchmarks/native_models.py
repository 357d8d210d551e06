"""Two kinds of model beside their own library: wide sparse rows on LightGBM, and CatBoost's symmetric trees."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import catboost
import lightgbm
import numpy as np
from scipy import sparse

from benchmarks.clock import batches, markdown, us_a_call
from benchmarks.shapes import Case, numeric, parser
from treelr_export import Predictor


def hashed_rows(n_columns: int, n_rows: int = 20_000, n_stored: int = 40) -> tuple[Any, Any]:
    """Rows of ones in columns of Zipf-like frequency, as hashed categories give, and a target that they explain."""
    rng = np.random.default_rng(0)
    columns = rng.permutation(n_columns)[(n_columns ** rng.random(n_rows * n_stored)).astype(int) - 1]
    X = sparse.csr_matrix((np.ones(len(columns)), columns, np.arange(n_rows + 1) * n_stored), (n_rows, n_columns))
    X.sum_duplicates()
    margins = X @ rng.normal(size=n_columns)
    return X, margins + 2 * rng.logistic(size=n_rows) > np.median(margins)


def versus(
    name: str, model: Any, size: int, theirs: Any, inputs: tuple[list[Any], list[Any]], seconds: float
) -> list[object]:
    """`inputs` holds the same batches as we take them and as the library prefers them."""
    ours = Predictor(Case(name, model, None, None, Path()).graph()).predict_proba
    np.testing.assert_allclose(ours(inputs[0][0])[:, 1], theirs(inputs[1][0]), atol=1e-5)
    micros = us_a_call({"ours": (ours, inputs[0]), "theirs": (theirs, inputs[1])}, seconds)
    return [name, size, micros["ours"] * 1e3 / size, micros["theirs"] * 1e3 / size, micros["theirs"] / micros["ours"]]


def sparse_cases(options: Any) -> Iterator[list[object]]:
    for n_columns, n_trees in ((8000, 30), (8000, 100), (8000, 500), (2**20, 100)):
        (X, y), path = hashed_rows(n_columns), options.work / f"sparse_{n_columns}_{n_trees}.txt"
        if not path.exists():
            lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(X, y), n_trees).save_model(path)
        model = lightgbm.Booster(model_file=path)
        for size in (1, 500):
            parts = [X[start : start + size] for start in range(0, min(X.shape[0], 2000 * size), size)]
            name = f"LightGBM, {n_trees} x 31 leaves, {n_columns:,} sparse columns"
            yield versus(name, model, size, partial(model.predict, num_threads=1), (parts, parts), options.seconds)


def catboost_cases(options: Any) -> Iterator[list[object]]:
    X, y = numeric("credit", options.data)
    for n_trees, depth in ((1000, 6), (300, 8)):
        path = options.work / f"catboost_{n_trees}_{depth}.cbm"
        if not path.exists():
            settings = {"iterations": n_trees, "depth": depth, "allow_writing_files": False, "verbose": 0}
            catboost.CatBoostClassifier(**settings).fit(X, y).save_model(path)
        model, parts = catboost.CatBoostClassifier().load_model(path), batches(X, 1024)
        inputs = parts, list(map(np.asfortranarray, parts))
        name = f"CatBoost, {n_trees:,} x depth {depth}"
        yield versus(name, model, 1024, partial(_positive, model), inputs, options.seconds)


def _positive(model: Any, rows: Any) -> Any:
    return model.predict_proba(rows, thread_count=1)[:, 1]


def main() -> None:
    options = parser(__doc__).parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = [*sparse_cases(options), *catboost_cases(options)]
    print(markdown(["Model", "Batch", "Predictor, ns a row", "Its library", "Speed-up"], rows))


if __name__ == "__main__":
    main()
