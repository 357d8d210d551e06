import csv
import gzip
import io
import random
import zipfile
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from treelr_export.data import delimited
from treelr_export.data.scores import read_scores
from treelr_export.data.tables import open_table
from treelr_export.data.writer import writing_table
from treelr_export.errors import TreeLRError

CLEAN = "id,price,city,n\n007,1234.5,Oslo,1\n008,,São Paulo,2\n009,-0.25,,3\n"
EXPECTED = {
    "id": ["007", "008", "009"],
    "price": [1234.5, None, -0.25],
    "city": ["Oslo", "São Paulo", None],
    "n": [1, 2, 3],
}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "rows").write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / "rows"

    return save


def read_table(path, header=None, **options):
    hints = [name for names in options.values() for name in names]
    return open_table(path, header=header, hints=hints).read(**options)


def zipped(*texts):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for index, text in enumerate(texts):
            archive.writestr(f"{index}.csv", text)
    return buffer.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "ledger": CLEAN.replace("1234.5", "$1234.50").replace("-0.25", "(0.25)"),
    "minus last": CLEAN.replace("-0.25", "0.25-"),
    "decomposed accents": CLEAN.replace("ão ", "a\u0303o\u00a0"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line break": CLEAN.rstrip(),
    "markers": CLEAN.replace("008,,", "008,NA,").replace(",,3", ",?,3"),
    "title": "Clicks, by día\n\n" + CLEAN,
    "padded title": "Clicks,,,\n,,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": CLEAN.replace("008", "\n,,,\n  \n008") + ",,,\n\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
    "parquet": pd.DataFrame(EXPECTED).astype({"city": "category"}).to_parquet(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(spelling, saved):
    table = read_table(saved(SPELLINGS[spelling]))
    assert table.equals(pa.table(EXPECTED))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("39, State-gov, 7\n50, Private, 8\n", ("0", "1", "2")),
        ("Letter,1,2,3,4,5,6\nT,2,8,3,5,1,8\n", ("Letter", "1", "2", "3", "4", "5", "6")),
        (",0,1,2\n0,0.5,1.5,2.5\n", ("Unnamed: 0", "0", "1", "2")),
        ("city,kind\nOslo,a\nRome,a\n", ("city", "kind")),
        ("Oslo,a\nRome,a\n", ("0", "1")),
        ("score\n0,25\n0,5\n", ("score",)),
    ],
)
def test_the_header_is_detected(text, names, saved):
    assert open_table(saved(text)).names == names


def test_an_ambiguous_header_must_be_stated(saved):
    path = saved("1,oops,3\n4,5,6\n")
    with pytest.raises(TreeLRError, match=r"could be column names or data\. Pass --header or --no-header"):
        open_table(path)
    assert (len(read_table(path, header=True)), len(read_table(path, header=False))) == (1, 2)


def test_types_hold_for_the_whole_of_a_long_file(saved, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 256)
    table = open_table(saved("a,b,c\n" + "1,2,3\n" * 200 + "1.5,18446744073709551615,03\n"))
    fractions = []
    batches = list(table.batches(progress=fractions.append))
    assert len(batches) > 4 and fractions == sorted(fractions) and fractions[-1] == 1
    assert {tuple(batch.schema.types) for batch in batches} == {(pa.float64(), pa.string(), pa.string())}


def test_floats_are_rounded_correctly(saved):
    values = np.random.default_rng(0).integers(0, 2**62, 2000).view(np.float64).tolist()
    cells = [*map(repr, values), "9007199254740993", "2.2250738585072011e-308", "+1E3", "-inf"]
    assert read_table(saved("\n".join(["x", *cells])))["x"].to_pylist() == list(map(float, cells))


def test_text_stays_as_typed_and_known_categories_are_not_missing(saved):
    path = saved("a,b,c\nNA,NA,NA\n 1.0 ,7.0,?\n")
    table = read_table(path, text=["a"], labels={"b": ["7"], "c": ["NA"]})
    assert table.to_pydict() == {"a": ["NA", " 1.0 "], "b": [None, "7"], "c": ["NA", None]}


@pytest.mark.parametrize(
    "cells",
    [
        ("2024-02-01 17:45", "2024-02-13"),
        ("2024-02-01T18:45:00+01:00", "2024-02-13T00:00:00Z"),
        ("01/02/2024 17:45", "13/02/2024"),
        ("2/1/24 5:45 PM", "2/13/24"),
        ("01.02.2024 17:45:00", "13.02.2024"),
        ("1 Feb 2024 17:45", "2024/02/13"),
    ],
)
def test_dates_are_read_in_the_order_that_the_column_shows(cells, saved):
    table = read_table(saved("\n".join(["when", *cells, "NA"])), times=["when"])
    assert table["when"].to_pylist() == [datetime(2024, 2, 1, 17, 45), datetime(2024, 2, 13), None]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("", {}, "holds no rows"),
        ("t\n01/02/2024\n", {"times": ["t"]}, "'01/02/2024' in row 1.*whether day or month"),
        ("t\n2024-01-02\n17:45\n", {"times": ["t"]}, "'17:45' in row 2, which is not a date"),
        ("a;b\n1.234;2\n", {}, "'1.234' in row 1.*decimals or thousands"),
        ('a,b\n"1,234",2\n', {}, "'1,234' in row 1.*decimals or thousands"),
        ("a,b\n" + "".join(f"{n},1\n" for n in range(50)) + "5O,1\n", {}, "'5O' in row 51, but nearly all"),
        ("a,b\n1,2\n3,4\n5\n6,7\n", {}, "Row 3 has 1 cells, but the table has 2"),
        ('a,b\n1,2\n3,"x\n4,y\n', {}, "Row 2 opens a quote that is never closed"),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "Row 3, the last, is marked 'Total'"),
        ("a\n" + "".join(f"{n}.5%\n" for n in range(12)), {}, "'0.5%' in row 1, a percentage"),
        ("a,a\n1,2\n", {}, "'a' could be any of 'a', 'a'"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode("cp1252"), {}, "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], {}, "damaged or cut off"),
        (SPELLINGS["parquet"][:-20], {}, "damaged or cut off"),
        (zipped(CLEAN, CLEAN), {}, "exactly one table"),
    ],
    ids=range(16),
)
def test_what_cannot_be_read_is_explained(data, options, message, saved):
    with pytest.raises(TreeLRError, match=message):
        read_table(saved(data), **options)


@pytest.mark.parametrize("ending", ["csv", "tsv.gz", "parquet"])
def test_any_text_survives_writing_and_reading_in_small_blocks(ending, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 512)
    rng = random.Random(0)
    cells = ["".join(rng.choices("a1é,;\t\"'\n=-@ ", k=rng.randrange(1, 6))) for _ in range(600)]
    table = pa.table({"n": range(len(cells)), "text": cells})
    with writing_table(tmp_path / f"out.{ending}") as write:
        write(table[:100])
        write(table[100:])
    assert read_table(tmp_path / f"out.{ending}", text=["text"]).equals(table)


def test_written_cells_are_never_formulas(tmp_path):
    with writing_table(tmp_path / "out.csv") as write:
        write(pa.table({"=name": ["=1+1", "@a", " +a", "-1+1", "-1.5", "-"]}))
    cells = [cell for (cell,) in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert cells == ["'=name", "'=1+1", "'@a", "' +a", "'-1+1", "-1.5", "-"]


@pytest.mark.parametrize("n_columns", [1, 2])
@pytest.mark.parametrize("n_rows", [None, 5])
def test_scores_load_however_they_were_saved(n_columns, n_rows, tmp_path):
    scores, path = np.random.default_rng(0).random((5, n_columns)), tmp_path / "scores.npy"
    for save in (
        lambda: np.save(path, scores.squeeze()),
        lambda: np.savetxt(path, scores),
        lambda: np.savetxt(path, scores, delimiter=","),
        lambda: pd.DataFrame(scores).to_csv(path),
        lambda: pd.DataFrame(scores).to_csv(path, index=False),
        lambda: pd.DataFrame(scores).add_prefix("p").to_csv(path, index=False, sep=";", decimal=","),
        lambda: pd.DataFrame(scores).add_prefix("p").to_parquet(path),
    ):
        save()
        np.testing.assert_array_equal(read_scores(path, n_rows=n_rows), scores)


def test_wrong_scores_are_explained(saved, tmp_path):
    with pytest.raises(TreeLRError, match="has 2 rows of scores, but the data has 1"):
        read_scores(saved("0.5\n0.25\n"), n_rows=1)
    np.save(tmp_path / "objects.npy", np.array([None]))
    with pytest.raises(TreeLRError, match="not a whole array of numbers"):
        read_scores(tmp_path / "objects.npy")
