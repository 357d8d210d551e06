"""From whatever the user saved to a `Source`. A layout is read, stated or proved against scores, never guessed."""

from dataclasses import replace
from typing import Any

from treelr_export.readers.ensembles import reading
from treelr_export.readers.files.models import load_models
from treelr_export.readers.layout.candidates import candidates
from treelr_export.readers.layout.parts import find_parts
from treelr_export.readers.layout.select import select_by_owner, select_by_scores, select_unaided
from treelr_export.readers.options import ReadOptions, is_path
from treelr_export.readers.pipeline.introspect import name_of
from treelr_export.readers.source import Source


def read_model(model: Any, options: ReadOptions | None = None) -> Source:
    """Read an estimator, a Pipeline, or a tuple, list, dict or object that holds fitted parts; or their files.

    Expected scores are always checked. With trust, an object of the user's class is the reference model. Either
    proves what the model does not record, and the options `layout` and `missing` state it.
    """
    model, options = load(model, options or ReadOptions())
    with reading(f"its {name_of(model)}"):
        parts = find_parts(model, options)
        if options.expect is not None:
            return select_by_scores(parts, options)
        if parts.owner is not None:
            return select_by_owner(candidates(parts, options), parts.owner, options.sample)
        return select_unaided(candidates(parts, options))


def load(model: Any, options: ReadOptions) -> tuple[Any, ReadOptions]:
    """The model's objects, and the options with `trust` settled."""
    paths = [model] if is_path(model) else model
    if isinstance(paths, list | tuple) and paths and all(map(is_path, paths)):
        return load_models(paths, trust=bool(options.trust)), replace(options, trust=bool(options.trust))
    return model, replace(options, trust=options.trust is not False)
