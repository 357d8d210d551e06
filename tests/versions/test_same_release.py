"""The quick part of `.ci/versions`: another process trains with the installed libraries, and saves its scores."""

import subprocess
import sys

import pytest

from tests.versions import trainer
from tests.versions.checking import FAILURES, check
from treelr_export.readers.facts import Fact

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, trainer.__file__, folder, "0", str(len(trainer.KINDS))], check=True)
    return folder


@pytest.mark.parametrize("seed", range(len(trainer.KINDS)), ids=[" ".join(kind) for kind in trainer.KINDS])
def test_a_saved_model_gives_its_own_scores_or_is_refused_for_a_known_reason(cases, seed):
    outcome = check(cases / str(seed))
    assert outcome.verdict not in FAILURES, outcome


def test_a_reader_that_assumes_nan_was_missing_is_caught(cases, monkeypatch):
    """Parity passes with this fault, since the reference model shares it."""
    monkeypatch.setattr(
        "treelr_export.readers.ensembles.xgboost.missing_finding", lambda *_, **__: Fact("missing", "NaN", "recorded")
    )
    assert check(cases / "4").verdict == "wrong"  # a JSON file, which has lost its missing=-999
