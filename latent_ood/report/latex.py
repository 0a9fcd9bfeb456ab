"""A table as LaTeX that needs only booktabs, and compiles whatever its names hold."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

from latent_ood.report.cells import COLUMN_WIDTH, Block, Cell, Column, Table, blocks

_MOST_LINES = 42  # that fit on a page, with the headings and the caption
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_SIGNS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    **{letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split(), strict=True)},
    **{letter: f"{{\\{name}}}" for letter, name in zip("ßøØæÆłŁ", ("ss", "o", "O", "ae", "AE", "l", "L"), strict=True)},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\`{}",
    "°": r"$^\circ$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "“": "``",
    "”": "''",
    "’": "'",
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_SETUP = (
    r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{4pt}",
    r"\renewcommand{\bfdefault}{b}% bold digits as wide as plain ones",
    r"\providecommand{\resizebox}[3]{#3}% with graphicx, a table that is too wide shrinks to fit",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
)


def escaped(text: str) -> str:
    text = "".join(map(_character, unicodedata.normalize("NFC", re.sub("-(?=-)", "-\u200c", text))))
    # At the start of a row, these would be arguments of the line break or the rule before it.
    return "{}" + text if re.match(r"\s*[\[*]", text) else text


def _character(character: str) -> str:
    if character in _SIGNS:
        return _SIGNS[character]
    if not character.isprintable():
        return "{}" if character == "\u200c" else " "  # the first keeps hyphens from joining into a dash
    if character.isascii():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    # XeTeX and LuaTeX take any character. pdfTeX would stop, so it gets the character's number.
    return rf"{{\ifdefined\Uchar {character}\else[U+{ord(character):04X}]\fi}}"


def source(table: Table) -> str:
    """One float, or several if the table is too wide or too long for a page."""
    title, lines = table.title.partition(". ")[2] or table.title, [r"% Needs \usepackage{booktabs}"]
    pages = [(block, body) for block in blocks(table) for body in _bodies(block)]
    for number, (block, body) in enumerate(pages):
        kind = "table" if block.width <= COLUMN_WIDTH else "table*"
        text = rf"Continued from Table~\ref{{tab:{table.name}}}." if number else escaped(table.caption)
        lines += [
            rf"\begin{{{kind}}}[tp]",
            rf"\caption{{{escaped(title)}{'.' * (title[-1] != '?')} {text}}}",
            rf"\label{{tab:{table.name}{f'-{number + 1}' if number else ''}}}",
            *_SETUP,
            rf"\begin{{tabular}}{{l{'r' * len(block.columns)}}}",
            r"\toprule",
            *_head(block),
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{kind}}}",
        ]
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _head(block: Block) -> Iterator[str]:
    if block.groups:
        yield _row(["", *(rf"\multicolumn{{{size}}}{{c}}{{{escaped(name)}}}" for name, size in block.groups)])
    first = 2
    for name, size in block.groups:
        if name:
            yield rf"\cmidrule(lr){{{first}-{first + size - 1}}}"
        first += size
    yield _row(["", *map(_heading, block.columns)])


def _heading(column: Column) -> str:
    side, text = "c" if column.is_centred else "r", r"\\".join(map(escaped, column.heading))
    if len(column.heading) > 1:
        text = rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
    return rf"\multicolumn{{1}}{{c}}{{{text}}}" if column.is_centred else text


def _bodies(block: Block) -> list[list[str]]:
    """The rows of each page. A group of rows stays together if it can."""
    pages: list[list[str]] = [[]]
    for group, members in groupby(enumerate(block.rows), lambda row: row[1][0]):
        rows = [
            _row([r"\quad " * bool(group) + escaped(label), *(_cell(column.cells[at]) for column in block.columns)])
            for at, (_, label) in members
        ]
        heading = [_row([rf"\multicolumn{{{len(block.columns) + 1}}}{{l}}{{\emph{{{escaped(group)}}}}}"])] * bool(group)
        for start in range(0, len(rows), _MOST_LINES):
            part = heading + rows[start : start + _MOST_LINES]
            if pages[-1] and len(pages[-1]) + len(part) > _MOST_LINES:
                pages.append([])
            pages[-1] += [r"\addlinespace[2pt]" * bool(pages[-1]) + part[0], *part[1:]]
    return pages


def _cell(cell: Cell) -> str:
    number, rest, padding = (escaped(text).replace(r" $\pm$ ", r"\,$\pm$\,") for text in cell[:3])
    return (rf"\textbf{{{number}}}" if cell.is_bold else number) + rest + (rf"\phantom{{{padding}}}" if padding else "")
