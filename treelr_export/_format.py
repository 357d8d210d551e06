"""The pieces that the text form of every result is made of."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]], *, n_left: int = 1) -> str:
    """Aligned columns: the first `n_left` to the left, and the rest to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def aligned(index: int, cell: str) -> str:
        return cell.ljust(widths[index]) if index < n_left else cell.rjust(widths[index])

    return "\n".join("  ".join(aligned(*pair) for pair in enumerate(line)).rstrip() for line in lines)


def titled(fields: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Each title once, with its lines beside it."""
    output = []
    for title, lines in fields:
        for index, line in enumerate(lines):
            heading = title if index == 0 else ""
            output.append(f"{heading:<9} {line}")
    return "\n".join(output)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(items: Sequence[object], limit: int = 6) -> str:
    shown = ", ".join(map(str, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def size(n_bytes: int) -> str:
    return f"{n_bytes / 1e6:,.1f} MB" if n_bytes >= 1e6 else f"{n_bytes / 1e3:,.0f} kB"


def duration(microseconds: float) -> str:
    return f"{microseconds / 1e3:,.2f} ms" if microseconds >= 1e3 else f"{microseconds:.1f} us"
