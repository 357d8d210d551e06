"""Read a model as it was read for a file, which may be from before exports recorded their facts."""

from contextlib import suppress
from dataclasses import replace

from treelr_export.errors import ParityError
from treelr_export.graph.metadata import Signature
from treelr_export.model.arrays import Dtype
from treelr_export.model.hash import model_hash
from treelr_export.readers.facts import Fact
from treelr_export.readers.options import ReadOptions
from treelr_export.readers.read import read_model
from treelr_export.readers.source import Source


def is_earlier(signature: Signature) -> bool:
    return "facts" not in signature.source


def read_for_file(model: object, options: ReadOptions, signature: Signature) -> Source:
    """Raises ParityError where the earlier release is known to have exported such a model wrongly."""

    def read(dtype: Dtype | None, assume: bool = False) -> Source:
        source = read_model(model, replace(options, dtype=dtype, assume=assume))
        takes_names = not source.named and signature.named and len(signature.names) == len(source.scorer.columns)
        return source.with_names(signature.names) if takes_names else source  # those of the rows it was exported with

    if not is_earlier(signature):
        return read(signature.dtype)
    # That release computed a Pipeline's steps in float64 even for float32 input, unless its sample was float32.
    shown = read(None, assume=True)
    if shown.scorer.float32_sums:
        raise _outdated("did not round as XGBoost does. The isotonic curve can magnify that past the parity bound")
    if (decision := shown.scorer.decision) and decision.threshold != 0.5:
        raise _outdated(f"gave the most probable class as the label, though the threshold is {decision.threshold:g}")
    with suppress(ParityError):  # the expected scores may rule float32 out
        if signature.dtype == "float32" and _is_file_of(narrow := read("float32"), signature):
            return narrow
    source = read("float64")
    if (fact := _float32_fact(shown)) and _is_file_of(source, signature):
        raise _outdated(f"took the rows for float64, so some reach other leaves. Their type is {fact.answer}")
    if signature.dtype == "float32":
        return replace(source.as_plain(), checked_against=f"{source.checked_against}, given the rows as float64")
    return source


def _is_file_of(source: Source, signature: Signature) -> bool:
    return signature.source.get("hash") == model_hash(source.scorer)


def _float32_fact(source: Source) -> Fact | None:
    facts = (fact for fact in source.findings if isinstance(fact, Fact) and fact.how != "irrelevant")
    return next((fact for fact in facts if fact.topic == "dtype" and fact.answer.startswith("float32")), None)


def _outdated(what: str) -> ParityError:
    return ParityError(f"The file is from an earlier release of treelr-export, which {what}. Export the model again.")
