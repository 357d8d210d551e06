"""Files in the skops format, under the same allowlist as pickles.

skops does the loading, but it can only import a name or refuse the whole file. To load a user-defined class as a
placeholder instead, its name in the schema is first rewritten to the attribute `module:name` of this module.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any

from treelr_export.errors import TreeLRError
from treelr_export.inert import placeholder, refuse_call
from treelr_export.readers.files import allowlist
from treelr_export.readers.files.native import check_lightgbm

# These loaders call the type that a node names, so each may name only the types that it is meant for.
_TYPES_BY_LOADER = {
    "BytearrayNode": {"builtins.bytearray"},
    "BytesNode": {"builtins.bytes"},
    "DefaultDictNode": {"collections.defaultdict"},
    "DictNode": {"builtins.dict", "collections.OrderedDict", "collections.Counter", "sklearn.utils._bunch.Bunch"},
    "DTypeNode": {"numpy.dtype"},
    "JsonNode": {"builtins.str"},
    "ListNode": {"builtins.list"},
    "LossNode": {
        name for name in allowlist.REBUILDERS | allowlist.CLASSES if "._loss.Cy" in name or "_sgd_fast" in name
    },
    "MaskedArrayNode": {"numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray"},
    "NdArrayNode": {"numpy.ndarray", *(name for name in allowlist.VALUES if name.startswith("numpy."))},
    "PartialNode": {"functools.partial"},
    "RandomGeneratorNode": {"numpy.random._generator.Generator"},
    "RandomStateNode": {"numpy.random.mtrand.RandomState"},
    "SetNode": {"builtins.set", "builtins.frozenset"},
    "SliceNode": {"builtins.slice"},
    "SparseMatrixNode": {name for name in allowlist.CLASSES if name.startswith("scipy.sparse.")},
    "TreeNode": {"sklearn.tree._tree.Tree"},
    "TupleNode": {"builtins.tuple"},
}


def __getattr__(name: str) -> type:
    """The placeholder that skops gets when it imports a rewritten name."""
    module, colon, member = name.partition(":")
    if not colon:
        raise AttributeError(name)
    return placeholder(module, member)


def load_skops(data: bytes, *, trust: bool) -> object:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if "schema.json" not in archive.namelist():
            raise TreeLRError("It is a zip file, but not one that skops wrote. Unpack it and give the model inside.")
        skops = allowlist.import_optional("skops.io")
        data = _rewritten(archive, trust)
    return skops.loads(data, trusted=skops.get_untrusted_types(data=data))


def _rewritten(archive: zipfile.ZipFile, trust: bool) -> bytes:
    schema = json.loads(archive.read("schema.json"))
    for node in _nodes(schema):
        if node["__loader__"] == "LossNode":  # scikit-learn 1.6 to 1.8 give its module as "_loss"
            node["__module__"], _ = allowlist.current_name(node["__module__"], node["__class__"])
        if not trust or f"{node['__module__']}.{node['__class__']}" == allowlist.REMAINDER_COLUMNS:
            _restrict(node)
    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as copy:
        for member in set(archive.namelist()):
            copy.writestr(member, json.dumps(schema) if member == "schema.json" else archive.read(member))
    return rewritten.getvalue()


def _nodes(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and isinstance(value.get("__loader__"), str):
        yield value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for child in value:
            yield from _nodes(child)


def _restrict(node: dict[str, Any]) -> None:
    """Leave an allowed node as it is, point it at a placeholder, or refuse the file."""
    loader, module, name = node["__loader__"], node["__module__"], node["__class__"]
    dotted = f"{module}.{name}"
    if loader == "JsonNode" and node["content"].startswith(r'"tree\n'):
        check_lightgbm(json.loads(node["content"]))
    if loader == "MethodNode":
        method = node["content"]["func"]
        if dotted in allowlist.CLASSES and method in allowlist.METHODS and not module.startswith("pandas"):
            return
        loader, name = "FunctionNode", f"{name}.{method}"
        del node["content"]
    elif loader in ("ObjectNode", "CachedNode"):
        if dotted in allowlist.CLASSES:
            return
    elif loader in ("FunctionNode", "TypeNode") and "content" not in node:
        if ".".join(allowlist.current_name(module, name)) in allowlist.VALUES:
            return
    elif dotted in _TYPES_BY_LOADER.get(loader, ()):
        return
    else:
        refuse_call(dotted)
    node.update(__loader__=loader, __module__=__name__, __class__=f"{module}:{name}")
