"""Lays out the tables that the self-check, the benchmarks and the races print."""

from collections.abc import Iterable, Sequence


def table_row(cells: Sequence[str], widths: Sequence[int], *, bars: bool = True) -> str:
    """One line of a table, with each cell padded to its width. With `bars` it is Markdown."""
    padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
    return f"| {' | '.join(padded)} |" if bars else "".join(padded).rstrip()


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, aligned: bool = True) -> str:
    """A Markdown table. Aligned columns read well in a terminal, and unaligned ones suit the source of a page."""
    body = [[str(cell) for cell in row] for row in rows]
    if aligned:
        widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
        dashes = ["-" * width for width in widths]
    else:
        widths, dashes = [0] * len(header), ["---"] * len(header)
    return "\n".join(table_row(row, widths) for row in (header, dashes, *body))
