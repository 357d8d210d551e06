import pickle

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from treelr_export.cli.main import run

from treelr_export import Predictor

IDS = [str(2**53 + step) for step in range(4)]


@pytest.mark.parametrize("last, ints", [("-5", ("ad",)), ("other", ())])
def test_int_ids_moves_a_column_of_integers_or_says_that_there_is_none(tmp_path, capsys, last, ints):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"x": random.normal(size=400), "ad": pd.Categorical(random.choice([*IDS, last], 400))})
    model = LGBMClassifier(n_estimators=5, min_data_per_group=5, verbose=-1).fit(X, X["ad"].isin(IDS[::2]))
    path, graph, rows, scores = (str(tmp_path / name) for name in ("m.pkl", "m.onnx", "rows.csv", "scores.csv"))
    (tmp_path / "m.pkl").write_bytes(pickle.dumps(model))
    X.to_csv(rows, index=False)

    assert run([path, "--int-ids", "--data", rows]) == 0
    assert ("--int-ids changed nothing" in capsys.readouterr().out) == (not ints)
    assert Predictor(graph).signature.ints == ints
    assert run(["predict", graph, rows, "-o", scores]) == 0
    np.testing.assert_allclose(pd.read_csv(scores)["probability_True"], model.predict_proba(X)[:, 1], atol=1e-6)
    assert run(["verify", path, "--onnx", graph]) == 0
    assert run(["bench", graph, "--batch", "1,16", "--seconds", "0.01"]) == 0
