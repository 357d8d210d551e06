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


def with_names_of(signature: Signature, source: Source) -> Source:
    """The source with the file's column names, if it has as many columns as the file's model."""
    if signature.n_model_columns != len(source.scorer.columns):
        return source
    names = dict(zip(signature.positions or range(len(signature.names)), signature.names, strict=True))
    return source.with_names([names.get(index, column.name) for index, column in enumerate(source.scorer.columns)])


def read_for_file(model: object, options: ReadOptions, signature: Signature) -> Source:
    """Raises ParityError where the earlier release is known to have exported such a model wrongly."""

    def read(dtype: Dtype | None, assume: bool = False) -> Source:
        source = read_model(model, replace(options, dtype=dtype, assume=assume))
        if source.named or not signature.named:
            return source
        # The names are those of the rows that it was exported with. A compact file has only some of them.
        renamed = options.with_sample_names(source) if signature.positions else source
        knows_all = renamed.named or not signature.positions
        return replace(with_names_of(signature, renamed), named=knows_all)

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
