import sys

import pytest

from tests.readers.files import mutations


@pytest.mark.skipif(sys.platform != "linux", reason="the children are forked")
@pytest.mark.parametrize("seed", range(26))
def test_a_damaged_model_exports_with_parity_or_gets_a_message(seed, tmp_path):
    name, outcome = mutations.outcome(seed, tmp_path)
    assert outcome in ("exported", "failed parity", "refused on loading", "refused on reading"), name
