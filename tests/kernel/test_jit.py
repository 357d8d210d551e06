import shutil
from pathlib import Path

from treelr_export.kernel import jit


def test_a_change_to_any_kernel_source_file_changes_the_cache_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(jit.__file__).parent, tmp_path / "kernel", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(jit, "__file__", str(folder / "jit.py"))
    monkeypatch.setattr(jit, "_fingerprint", jit._fingerprint.__wrapped__)
    sources = list(folder.rglob("*.py"))
    assert folder / "blocks" / "route.py" in sources
    cache_folders = {jit.cache_folder()}
    for source in sources:
        source.write_bytes(source.read_bytes() + b"\n")
        cache_folders.add(jit.cache_folder())
    assert len(cache_folders) == len(sources) + 1
