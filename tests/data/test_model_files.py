import gzip
import pickle

import joblib
import lightgbm
import numpy as np
import pandas as pd
import skops.io
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

from treelr_export.data.model_files import holds_model


def test_models_and_tables_are_told_apart_by_their_contents(tmp_path):
    X, y = np.arange(40.0)[:, None], np.arange(40) % 2
    head, trees = LogisticRegression().fit(X, y), XGBClassifier(n_estimators=1, n_jobs=1).fit(X, y).get_booster()
    models = [pickle.dumps(model, protocol) for protocol in (0, 1, 2, 5) for model in (head, [head], {"head": head})]
    models += [skops.io.dumps(head), trees.save_raw("json"), trees.save_raw("ubj")]
    models.append(lightgbm.train({"verbose": -1}, lightgbm.Dataset(X, y), 1).model_to_string().encode())
    path = tmp_path / "file"
    for method in ("zlib", "gzip", "bz2", "xz", "lzma"):
        joblib.dump(head, path, compress=(method, 3))
        models.append(path.read_bytes())
    frame = pd.DataFrame({"learner": ["é"], "tree": [1]})
    text = frame.to_csv(index=False)
    tables = [text.encode(), text.encode("utf-16"), gzip.compress(text.encode("cp1252")), frame.to_parquet()]
    tables += [frame.to_json(orient="records", lines=True).encode(), b"1 1:2\n", b"x^2,y\n1,2\n", b""]
    for data in models + tables:
        path.write_bytes(data)
        assert holds_model(path) == (data in models), data[:20]
