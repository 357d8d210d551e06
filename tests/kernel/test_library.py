import pytest

from treelr_export import kernel_library
from treelr_export.errors import TreeLRError
from treelr_export.kernel import jit, library
from treelr_export.kernel.isa import PORTABLE, isas_for
from treelr_export.kernel.plugin import emit_plugin


@pytest.mark.parametrize("damaged", ["*/libtreelr.so", "*.library", "**/*.*"])
@pytest.mark.parametrize("contents", [b"", b"machine cod3"])
def test_a_damaged_cached_library_is_replaced(damaged, contents, tmp_path, monkeypatch):
    def link(linker, arch, system, folder):
        (folder / "built").write_bytes(b"machine code")
        return folder / "built"

    monkeypatch.setenv("TREELR_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_linker", lambda *_, **__: [])
    monkeypatch.setattr(library, "_link", link)
    kernel_library("x86_64-linux")
    paths = list(jit.cache_folder().glob(damaged))
    assert paths
    for path in paths:
        path.write_bytes(contents)
    assert kernel_library("x86_64-linux").read_bytes() == b"machine code"


@pytest.mark.parametrize("target", library.TARGETS)
def test_the_plugin_compiles_with_no_assembly_parser(target):
    """LLVM aborts the process on inline assembly for any CPU but the host's."""
    arch, system = target.split("-")
    triple = f"{arch}-{library._SYSTEMS[system].triple}"
    module = emit_plugin(isas_for(triple), system)
    assert " asm " not in str(module)
    assert b"RegisterCustomOps" in jit.object_code(module, isas_for(triple)[-1], triple)


def test_a_target_that_llvm_lacks_is_refused():
    with pytest.raises(TreeLRError, match="cannot compile for abacus-linux"):
        jit.object_code(emit_plugin([PORTABLE], "linux"), PORTABLE, "abacus-linux")
