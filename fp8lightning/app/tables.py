"""Tables that read well both in a terminal and as Markdown."""

import re
from collections.abc import Sequence


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[_as_text(str(cell)) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def _as_text(cell: str) -> str:
    return re.sub(r"[\\|<\[*`]", r"\\\g<0>", re.sub(r"[\x00-\x1f]", " ", cell))
