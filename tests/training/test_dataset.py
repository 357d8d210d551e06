import numpy as np
import pyarrow as pa
import pytest
from sklearn.datasets import load_iris

from treelr_export.errors import TreeLRError
from treelr_export.training.dataset import TableOptions, prepare, read_prepared
from treelr_export.training.demo import click_log
from treelr_export.training.target import class_indices

LOG = click_log(600)
CLICK = LOG["click"].to_numpy()


def with_columns(**columns):
    return pa.table(dict(zip(LOG.schema.names, LOG.columns, strict=True)) | columns)


def test_says_how_it_read_each_column():
    table = with_columns(
        row=np.arange(600),
        request=[f"r{n}" for n in range(600)],
        day=[f"2024-01-{1 + n % 28:02}" for n in range(600)],
        fixed=[7] * 600,
        mobile=["TRUE", "false"] * 300,
    )
    prepared = prepare(table, TableOptions("Click", ids=("position",), drop=("price,city",)))
    read = {reading.column: (reading.role, reading.detail) for reading in prepared.readings}
    assert read["position"] == ("ID", "6 categories")
    assert read["hour"] == ("number", "0 to 23")
    assert read["mobile"] == ("number", "0 to 1")
    assert read["price"] == read["city"] == ("left out", "by --drop")
    assert read["row"] == ("left out", "numbers the rows")
    assert read["request"] == ("left out", "a different category in every row")
    assert read["fixed"] == ("left out", "the same in every row")
    assert read["day"][0] == "left out" and read["day"][1].startswith("dates; the latest rows hold too few")
    assert list(prepared.X) == ["hour", "position", "user_ctr", "times_seen", "device", "ad", "site", "mobile"]


@pytest.mark.parametrize(
    "leak",
    [
        [f"order {n}" if clicked else None for n, clicked in enumerate(CLICK)],
        CLICK * np.linspace(1, 9, 600),
        np.where(CLICK, "paid", "none"),
    ],
)
def test_a_column_that_gives_the_target_away_is_named_and_can_be_kept(leak):
    with pytest.raises(TreeLRError, match=r"Column 'after' gives the target 'click' away.*--drop after"):
        prepare(with_columns(after=leak), TableOptions("click"))
    assert "after" in prepare(with_columns(after=leak), TableOptions("click", keep=("after",))).X


def test_a_copy_of_a_regression_target_is_a_leak():
    table = click_log(3000)
    with pytest.raises(TreeLRError, match="Column 'cents' gives the target 'price' away"):
        prepare(table.append_column("cents", pa.array(table["price"].to_numpy() * 100)), TableOptions("price"))


def test_a_strong_feature_is_no_leak():
    prepared = prepare(pa.table(load_iris(as_frame=True).frame), TableOptions("target"))
    assert (prepared.task, prepared.X.shape) == ("multiclass", (150, 4))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (LOG, TableOptions("clicks"), "--target: Column 'clicks' is missing.*Is 'click' meant"),
        (with_columns(click=[0] * 600), TableOptions("click"), "The target 'click' has one class, 0"),
        (LOG.slice(0, 3), TableOptions("click"), "The target 'click' has a value in 3 rows"),
        (LOG, TableOptions("click", positive="yes"), "--positive is 'yes', but the target 'click' holds '0', '1'"),
        (LOG, TableOptions("click", drop=("click",)), "Column 'click' is in --target and --drop"),
        (LOG, TableOptions("device", task="regression"), "The target 'device' holds text"),
        (LOG.select(["click"]), TableOptions("click"), "no column to learn 'click' from"),
        (LOG, TableOptions("click", time="user_ctr"), "The time column 'user_ctr' is empty or not a time"),
    ],
)
def test_what_cannot_be_trained_on_is_named(table, options, message):
    with pytest.raises(TreeLRError, match=message):
        prepare(table, options)


def test_spellings_of_a_class_are_one_class_and_rows_without_one_are_skipped():
    labels = [["no", "no", "No", "no."][n % 4] if not clicked else "yes" for n, clicked in enumerate(CLICK)]
    prepared = prepare(with_columns(click=[None, *labels[1:]]), TableOptions("click"))
    assert prepared.classes.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(prepared.y, CLICK[1:])
    assert prepared.readings[-1].detail.endswith("rows without one are skipped: 1")


def test_positive_puts_one_class_against_the_rest():
    prepared = prepare(LOG, TableOptions("device", positive="Tablet"))
    assert prepared.classes.tolist() == ["not tablet", "tablet"]
    np.testing.assert_array_equal(class_indices(LOG["device"].to_numpy(), prepared.classes), prepared.y)
    np.testing.assert_array_equal(prepare(LOG, TableOptions("click", positive="0")).y, 1 - CLICK)


def test_class_indices_forgive_spelling_but_not_another_class():
    assert class_indices(np.array(["1.0", " 0", "TRUE"]), [0, 1]).tolist() == [1, 0, 1]
    with pytest.raises(TreeLRError, match="The target holds '2', but the model's classes are '0', '1'"):
        class_indices(np.array(["2"]), [0, 1])


def test_time_holds_out_the_latest_rows():
    prepared = prepare(LOG, TableOptions("click", time="price"))
    train, test = prepared.split()
    assert len(test) == 120 and prepared.X["price"][train].max() <= prepared.X["price"][test].min()


def test_a_file_with_no_header_has_numbered_columns(tmp_path):
    LOG.to_pandas().to_csv(path := tmp_path / "log.tsv", sep="\t", header=False, index=False)
    np.testing.assert_array_equal(read_prepared(path, TableOptions("-1")).y, CLICK)
    with pytest.raises(TreeLRError, match="no header, so its columns are numbered from 0"):
        read_prepared(path, TableOptions("click"))


def test_a_class_of_one_row_stays_with_the_training_rows():
    prepared = prepare(with_columns(click=[*"abcde", *["f", "g"] * 297, "f"]), TableOptions("click"))
    assert set(prepared.y[prepared.split()[0]]) == set(range(7))
