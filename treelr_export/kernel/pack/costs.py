"""Which engine takes how many rows, from an estimate of each one's cycles. The estimate reads only the model."""

from treelr_export.kernel import format as fmt
from treelr_export.kernel.isa import ISAS
from treelr_export.model.arrays import Array
from treelr_export.model.forest import Forest


def choose_engines(forest: Forest, fields: dict[str, int], sections: dict[str, Array]) -> dict[str, list[int]]:
    """The header's `blocks_from` and `use_lanes`."""
    return {
        "blocks_from": [32 if "groups" in sections else fmt.NEVER for _ in ISAS],
        "use_lanes": [int("lane_counts" in sections) for _ in ISAS],
    }
