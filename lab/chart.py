"""Draws the README's chart from the tables of docs/measurements.md."""

import re
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

WIDTH, LEFT, COLUMN, BAR, ROW = 880, 160, 236, 150, 19
# It has a background of its own, since a page's theme need not be the browser's.
STYLE = """
svg { --page: #fff; --ink: #1f2328; --faint: #59636e; --bar: #afb8c1; --ours: #2f81f7 }
@media (prefers-color-scheme: dark) { svg { --page: #0d1117; --ink: #e6edf3; --faint: #9198a1; --bar: #57606a } }
text { fill: var(--ink); font: 13px sans-serif } .faint { fill: var(--faint); font-size: 12px }
.bold { font-weight: bold } .title { font: bold 15px sans-serif } line { stroke: var(--ink) }
.page { fill: var(--page); stroke: var(--bar) } .bar { fill: var(--bar) } .ours { fill: var(--ours) }
"""


class Column(NamedTuple):
    head: str  # in the table
    title: str
    note: str
    unit: str


DATABASE = [
    Column("Database, %", "Database's speed", "of its speed alone; promised 75%", "%"),
    Column("Its p99, times", "Its p99 latency", "times that alone; less is better", "×"),
    Column("Job, %", "The cost: the job's speed", "of its speed alone; promised 25%", "%"),
]
READER = [
    Column("Reader, % of promise", "Reader's speed", "of what it is promised", "%"),
    Column("Its p99, ms", "Its p99 latency", "less is better", " ms"),
    Column("Total, %", "The cost: total speed", "of that with no control", "%"),
]
PANELS = {
    "first-run": ("Real disk: one reader beside four bulk readers (iofair bench)", READER),
    "postgres-real": ("Real disk: PostgreSQL beside a job, in cgroups", DATABASE),
    "postgres-guest": ("Model disk, emulated guest: PostgreSQL beside a job, in cgroups", DATABASE),
}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def bars(cells: list[str], rows: list[tuple[int, str]], x: float, unit: str) -> Iterator[str]:
    """A cell begins with its median and its range."""
    numbers = [[float(it.replace(",", "")) for it in re.findall(r"\d[\d,.]*", cell)[:3]] for cell in cells]
    scale = BAR / max([100 if unit == "%" else 0.01, *(it[2] for it in numbers if it)])
    for cell, found, (y, control) in zip(cells, numbers, rows, strict=True):
        if not found:
            yield text(x, y, cell, "faint")
            continue
        (median, low, high), is_ours = (it * scale for it in found), control == "iofair"
        yield f'<rect x="{x}" y="{y - 11}" width="{median:.1f}" height="13" class="{"ours" if is_ours else "bar"}"/>'
        yield f'<line x1="{x + low:.1f}" x2="{x + high:.1f}" y1="{y - 4.5}" y2="{y - 4.5}"/>'
        label = cell.split()[0].strip("*†") + unit + ("*" if "**" in cell else "")
        yield text(x + high + 5, y, label, "bold" if is_ours else "")


def draw(sections: dict[str, str]) -> str:
    parts, y = [], 0
    for name, (title, columns) in PANELS.items():
        parts.append(text(16, y := y + 30, title, "title"))
        table = [line[2:-2].split(" | ") for line in sections[name].splitlines() if line.startswith("| ")]
        if not table:
            parts.append(text(16, y := y + ROW, sections[name], "faint"))
            continue
        head, *rows = table
        top, places, y = y + 22, [], y + 36
        for row in rows:
            y += ROW + (5 if row[0] else 0)
            parts += [text(16, y, row[0], "faint")]
            parts += [text(80, y, row[1].replace("None", "No control"), "bold" if row[1] == "iofair" else "")]
            places.append((y, row[1]))
        for x, column in zip(range(LEFT, WIDTH, COLUMN), columns, strict=False):
            parts += [text(x, top, column.title, "bold"), text(x, top + 15, column.note, "faint")]
            parts += bars([row[head.index(column.head)] for row in rows], places, x, column.unit)
        y += 8
    key = "Each bar is the median of its runs, and each line their range. * iofair misses its target."
    parts.append(text(16, y := y + 22, key, "faint"))
    label = "Speed, latency and cost with no control, BFQ, iocost and iofair"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 14}" role="img" aria-label="{label}">'
    page = f'<rect x="0.5" y="0.5" width="{WIDTH - 1}" height="{y + 13}" rx="6" class="page"/>'
    return "\n".join([svg, f"<style>{STYLE}</style>", page, *parts, "</svg>\n"])
