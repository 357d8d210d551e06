"""What a parity check that passed has shown."""

from dataclasses import asdict, dataclass
from typing import Any

from treelr_export._format import titled
from treelr_export.export.parity.edge_rows import Coverage


@dataclass(frozen=True)
class Parity:
    checked_against: str
    engines: tuple[str, ...]
    n_given_rows: int
    n_given_checked: int  # fewer, evenly spread, past the budget
    n_generated_rows: int
    n_unscored: int  # rows on which Python raises or gives NaN, judged by the plain evaluator
    n_leaves_compared: int  # rows whose leaves the library could name
    worst_error: float  # absolute, over the rows that the library scored
    worst_relative_error: float  # of a probability where the library is that precise, or of the outputs' scale
    coverage: Coverage

    def fields(self) -> list[tuple[str, list[str]]]:
        rows = f"{self.n_generated_rows:,} generated rows"
        if self.n_given_rows:
            some = f"{self.n_given_checked:,} of " if self.n_given_checked < self.n_given_rows else ""
            rows = f"{some}your {self.n_given_rows:,} rows and {rows}"
        leaves = "same leaves" if self.n_leaves_compared else "leaves not compared (Python does not name them)"
        lines = [
            f"passed against {self.checked_against}",
            f"{rows}, on stock onnxruntime{' and the kernel' if len(self.engines) > 1 else ''}",
            f"{leaves}; worst error {self.worst_error:.1e} ({self.worst_relative_error:.1e} relative)",
        ]
        if self.n_unscored:
            lines.append(f"Python gives no score for {self.n_unscored:,} of the rows; the plain evaluator judged those")
        names = "leaves", "cut sides", "missing-value routes", "labels"
        shares = [
            f"all {hit:,} {name}" if hit == possible else f"{hit:,} of {possible:,} {name}"
            for name, (hit, possible) in zip(names, vars(self.coverage).values(), strict=True)
            if possible
        ]
        return [("Parity", lines), ("Coverage", [", ".join(shares)])]

    def __str__(self) -> str:
        return titled(self.fields())

    def to_dict(self) -> dict[str, Any]:
        coverage = {name: {"hit": hit, "possible": of} for name, (hit, of) in vars(self.coverage).items()}
        return {"passed": True, **asdict(self), "engines": list(self.engines), "coverage": coverage}
