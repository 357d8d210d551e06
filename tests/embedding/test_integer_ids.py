"""IDs supplied as integers or as text, to files that take them either way. The estimator gives the expected scores."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest

from tests.embedding.cases import USERS, id_clicks, with_integer_ids
from tests.embedding.toolchain import events, run, write_rows
from treelr_export import TreeLRClassifier, to_onnx
from treelr_export.graph.metadata import Signature, metadata, read_golden

pytestmark = pytest.mark.embedding

UNSEEN = [str(user) for user in (8, -1, 2**53 + 2, 2**53 - 1, 2**63 - 3, 3 - 2**63)]
NOT_CANONICAL = ["07", "+7", " 7", "7 ", "7.0", "7x", "7\0", "-07", "-0", "00", "-", "--7", "\u0667", "0x7"]
NOT_CANONICAL += [str(user) for user in (2**63, -(2**63), 1 - 2**63, 2**64 + 7, 2**63 + 2, -(2**63) - 1, 10**19 - 1)]
LAYOUTS = {  # numbers, text and IDs
    "integers": ("age,bid", "site", "user,slot"),
    "integers in another order": ("bid,age", "site", "slot,user"),
    "text": ("age,bid", "slot,site,user", ""),
    "one of each": ("age,bid", "site,slot", "user"),
}


@dataclass(frozen=True)
class Exported:
    model: TreeLRClassifier
    path: Path
    golden: list


def export(model, path, ints, **options):
    proto = to_onnx(model, **options)
    assert Signature.of(proto).ints == ints
    onnx.save(proto, path)
    return Exported(model, path, read_golden(metadata(proto)["treelr.golden"]))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("ids"), with_integer_ids()
    retrained = export(with_integer_ids([*USERS, "other"]), folder / "retrained.onnx", ("slot",), int_ids=True)
    assert any(row["cells"]["user"] == "other" for row in retrained.golden)
    return {
        "int": export(model, folder / "int.onnx", ("user", "slot"), int_ids=True),
        "text": export(model, folder / "text.onnx", ()),
        "retrained": retrained,
    }


def rows_for(users, path):
    """Twelve rows, each for every one of `users` and for a missing one."""
    X = id_clicks()[0][:12].drop(columns="user").merge(pd.Series([*users, None], name="user"), how="cross")
    X = X[["user", "age", "site", "bid", "slot"]]
    write_rows(path, X.fillna(np.nan).to_dict("list"))
    return X


def check(scores, model, X):
    np.testing.assert_allclose(np.loadtxt(scores), model.predict_proba(X), rtol=0, atol=1e-5)


def test_each_user_has_a_score_of_its_own(files, tmp_path):
    X = rows_for([*USERS, UNSEEN[0]], tmp_path / "rows.tsv")
    scores = files["int"].model.predict_proba(X)[:, 1].reshape(12, -1)
    differences = np.abs(scores[:, :, None] - scores[:, None, :]).max(axis=0)
    assert differences[np.triu_indices_from(differences, 1)].min() > 1e-3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_service_keeps_its_layout_as_columns_move_between_inputs(programs, kernel, files, layout, tmp_path):
    X = rows_for(USERS + UNSEEN + NOT_CANONICAL * (layout == "text"), tmp_path / "rows.tsv")
    X["user"] = X["user"].mask(X["user"].isin(NOT_CANONICAL), UNSEEN[0])
    paths = [path for name, file in files.items() for path in (file.path, tmp_path / name)]
    done = run(*programs.driver, "swap", kernel, *LAYOUTS[layout], tmp_path / "rows.tsv", *paths)
    for (name, file), event in zip(files.items(), events(done.stdout), strict=True):
        assert (event["engine"], int(event["golden_rows"])) == ("kernel" if kernel else "onnxruntime", len(file.golden))
        check(tmp_path / name, file.model, X)


def test_the_program_supplies_integers_if_asked(programs, kernel, files, tmp_path):
    command = *programs.example, files["int"].path, tmp_path / "rows.tsv", "--kernel", kernel, "--seconds", 0
    X = rows_for(USERS + UNSEEN, tmp_path / "rows.tsv")
    run(*command, "--ids", "int", "--output", tmp_path / "s")
    check(tmp_path / "s", files["int"].model, X)
    rows_for(["other"], tmp_path / "rows.tsv")
    assert "holds 'other', which is not an integer ID" in run(*command, "--ids", "int", status=2).stderr
    run(*command)


def test_a_service_that_rounds_its_ids_does_not_start(programs, files):
    assert "Golden row" in run(*programs.driver, "fault", "", files["int"].path, "rounded-id", status=2).stderr


@pytest.mark.parametrize(
    "users",
    [["02134", "10001", "60601"], ["7", "8", str(2**63 + 5)], ["7", "u7", "u8"]],
    ids=["zero-padded", "unsigned", "mostly text"],
)
def test_integers_are_refused_for_a_model_that_spells_its_ids_otherwise(programs, users, tmp_path):
    file = export(with_integer_ids(users), tmp_path / "model.onnx", ())
    done = run(*programs.driver, "swap", "", *LAYOUTS["integers"], "rows.tsv", file.path, tmp_path / "s", status=2)
    assert "The service supplies 'user' as integers, but the model has categories such as" in done.stderr


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (("age,bid,user", "site", "slot"), "needs the ID column 'user'"),
        (("age,bid", "site,user", "user,slot"), "'user' in both text and ids"),
    ],
)
def test_a_layout_has_each_id_column_once(programs, files, layout, message, tmp_path):
    done = run(*programs.driver, "swap", "", *layout, "rows.tsv", files["int"].path, tmp_path / "s", status=2)
    assert message in done.stderr
