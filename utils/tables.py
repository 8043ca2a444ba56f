"""Tables as CSV, Markdown and LaTeX. Text in a cell stays literal text in each."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from .files import open_atomic

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
LATEX_REPLACEMENTS = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # At the start of a row, these would be arguments of the previous row's line break.
    "[": "{[}",
    "*": "{*}",
}

type Rows = Sequence[Sequence[str]]


def format_csv(rows: Sequence[Sequence[object]]) -> str:
    """Return `rows` as CSV. None is empty, and text that a spreadsheet would run as a formula gets an apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES) else cell
            for cell in row
        ]
        for row in rows
    )
    return buffer.getvalue()


def write_table(path: Path, text: str) -> None:
    """Write the formatted table `text` to `path` as UTF-8. Excel needs a byte order mark to read a CSV file as such."""
    with open_atomic(path) as file:
        file.write(text.encode("utf-8-sig" if path.suffix == ".csv" else "utf-8", errors="backslashreplace"))


def _escape_markdown(text: str) -> str:
    # An underscore between two letters or digits is not markup.
    return re.sub(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def format_markdown(rows: Rows) -> str:
    """Return `rows`, of which the first is the header, as a table whose columns also align in a terminal."""
    escaped_rows = [[_escape_markdown(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*escaped_rows, strict=True)]
    escaped_rows.insert(1, ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    lines = []
    for name, *cells in escaped_rows:
        padded_cells = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        lines.append(f"| {' | '.join(padded_cells)} |\n")
    return "".join(lines)


def _escape_latex(text: str) -> str:
    escaped_text = "".join(LATEX_REPLACEMENTS.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"-(?=-)", "-{}", escaped_text)  # Adjacent hyphens would become a dash.


def format_latex(sections: Sequence[Rows]) -> str:
    """Return a `tabular` for the booktabs package, with a rule between `sections`. The first is the header."""
    bodies = ["".join(" & ".join(map(_escape_latex, row)) + " \\\\\n" for row in rows) for rows in sections]
    alignment = "l" + "r" * (len(sections[0][0]) - 1)
    body = "\\midrule\n".join(bodies)
    return f"\\begin{{tabular}}{{{alignment}}}\n\\toprule\n{body}\\bottomrule\n\\end{{tabular}}\n"
