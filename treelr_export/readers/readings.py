"""Every way in which a saved model could be read, each with what it assumes."""

from dataclasses import dataclass, replace

from treelr_export._format import counted
from treelr_export.errors import TreeLRError
from treelr_export.readers.layout.candidates import candidate_layouts
from treelr_export.readers.layout.dummies import assemble_dummies, leaf_dummies
from treelr_export.readers.layout.parts import Parts
from treelr_export.readers.layout.spec import Layout, Piece, spell
from treelr_export.readers.layout.stack import Stack, assemble_layout, sort_out
from treelr_export.readers.pipeline.assembly import Assembly, assemble_whole
from treelr_export.readers.pipeline.introspect import end_of, is_linear, name_of
from treelr_export.readers.pipeline.trace import Doubt, Misfit, Stated, require_fitted


@dataclass(frozen=True, eq=False)
class Candidate:
    assembly: Assembly
    layout: str | None  # in the words of --layout; None where the model records it
    certain: bool  # stated by the user or recorded by the model, rather than tried
    missing: float | None  # the value that was tried as XGBoost's missing one
    doubts: tuple[Doubt, ...]


def candidates(parts: Parts, layout: Layout | None, given: Stated) -> list[Candidate]:
    """At least one, or the reason why the parts fit together in no way."""
    stack = sort_out(parts, given)
    if parts.head is not None:
        require_fitted(end_of(parts.head, -1))
    elif parts.encoders and not parts.own and not is_linear(end_of(parts.trees, -1)):
        raise TreeLRError(
            f"The model holds {name_of(parts.trees)} and a OneHotEncoder, but no linear head"
            f"{''.join(f' ({name_of(part)} is not one)' for part in parts.leftovers[:1])}. Save the head with them; "
            "if the encoder comes before the trees, join the two in a Pipeline."
        )

    def candidate(assembly: Assembly, used: Layout | None, *, certain: bool) -> Candidate:
        doubts = (*_doubts(stack, used or ()), *assembly.doubts)
        shown = None if used is None or used == (Piece("leaves"),) else spell(used)
        return Candidate(assembly, shown, certain, given.missing, doubts)

    if layout is not None:
        if parts.head is None and layout == (Piece("leaves"),) and parts.preparer is None:
            raise TreeLRError("The model records its own layout. Leave out --layout.")
        if any(piece.offsets for piece in layout) and stack.id_encoder is None:  # its labels only looked like leaves
            stack = replace(stack, leaf_encoder=None, id_encoder=stack.leaf_encoder)
        return [candidate(assemble_layout(stack, layout, given), layout, certain=True)]
    if parts.head is None and parts.preparer is None:
        return [candidate(assemble_whole(parts.trees, given), None, certain=True)]
    if parts.head is not None and (dummies := leaf_dummies(stack, given)) is not None:
        return [candidate(assemble_dummies(stack, dummies, given), None, certain=True)]
    found, failures = [], []
    for tried in candidate_layouts(stack, given):
        try:
            assembly = assemble_layout(stack, tried, given)
        except Misfit as misfit:
            failures.append(misfit)
        else:
            # Trees, an encoder of their leaves and a head of just that width can go together in only one way.
            found.append(candidate(assembly, tried, certain=tried == (Piece("leaves"),)))
            if found[-1].certain and parts.preparer is None:
                break
    if not found:
        raise _no_fit(stack, failures[0], given)
    return found


def _doubts(stack: Stack, layout: Layout) -> list[Doubt]:
    parts = stack.parts
    unused = list(parts.leftovers)
    if parts.preparer is not None and not any(piece.prepared for piece in layout):
        unused.insert(0, parts.preparer)
    if stack.id_encoder is not None and not any(piece.kind == "ids" for piece in layout):
        unused.insert(0, stack.id_encoder)
    code = "{} is code of your own, which may do more than its parts show"
    leftover = "it also holds {}, and does not record whether scoring uses that"
    return [Doubt(code.format(name_of(item)), item) for item in parts.own[:1]] + [
        Doubt(leftover.format(name_of(part))) for part in unused
    ]


def _no_fit(stack: Stack, simplest: Misfit, given: Stated) -> TreeLRError:
    parts = stack.parts
    if parts.head is None or stack.ensemble is None:
        return simplest
    if parts.encoders:
        return Misfit(
            f"{simplest} If the head also reads other columns, list them in --layout, as in 'leaves, raw(age)'."
        )
    forest = given.ensemble(stack.ensemble).scorer.forest
    return Misfit(
        f"The {name_of(parts.head)} was fitted on {counted(end_of(parts.head, 0).n_features_in_, 'column')}, which "
        f"fits no usual layout of the {name_of(stack.ensemble)}'s {counted(forest.n_trees, 'tree')} and "
        f"{forest.n_leaves:,} leaves. Save the leaves' OneHotEncoder with them, or state the columns with --layout, "
        "as in 'tree*31+leaf, raw(age, income)'."
    )
