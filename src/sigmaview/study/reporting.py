"""Write a study's report: one HTML page, the same in Markdown, a CSV for each table and a PNG for each figure."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from sigmaview.config import EXECUTION_SETTINGS, Config, flatten
from sigmaview.study.cell_tables import cell_tables
from sigmaview.study.figures import PAPER_FIGURES, Drawing, draw, draw_curves
from sigmaview.study.paper_tables import PAPER_TABLES
from sigmaview.study.report_files import HEADING, replace_report
from sigmaview.study.results import AXES, Record
from sigmaview.study.sections import Section, read_sections
from sigmaview.study.table import Table, markdown_text

LEGEND = (
    "Entries are means over seeds, with the standard deviation and the number of seeds where there are several. "
    'Numbers marked "paper" are the paper\'s, not measured here. "n/a" does not apply, or lies outside the grid. '
    "Any other entry without a number of ours has not run."
)


@dataclass(frozen=True)
class Chapter:
    prefix: str  # of its files' names
    title: str
    facts: list[tuple[str, str]]
    paper_tables: list[Table]
    figures: list[Drawing]
    cell_tables: list[Table]


def write_report(folders: Sequence[Path], out: Path | None = None) -> dict[str, Any]:
    """Merge the folders' results and write the report into `out`, or else into the first of them."""
    sections, out = read_sections(folders), out or folders[0]
    several = len(sections) > 1
    chapters = [_chapter(section, place if several else None) for place, section in enumerate(sections, 1)]
    watched = {result["key"]: result for section in sections for result in section.results if result.get("curves")}
    if watched:  # the curves of all setups share one figure, since they are compared and never averaged
        chapters[0].figures.append(draw_curves([*watched.values()]))
    legend = LEGEND + " Setups differ in settings or data, and are never averaged together." * several
    templates = Environment(loader=PackageLoader("sigmaview.study"), autoescape=True, trim_blocks=True)
    templates.filters["base64"] = lambda png: base64.b64encode(png).decode()
    page = templates.get_template("report.html").render(legend=legend, chapters=chapters)
    files = {
        "report.html": page.encode(errors="backslashreplace"),
        "report.md": "\n".join([HEADING, f"{legend}\n", *map(_markdown, chapters)]).encode(),
    }
    for each in chapters:
        files |= {f"tables/{each.prefix}{t.name}.csv": t.csv().encode() for t in each.paper_tables + each.cell_tables}
        files |= {f"figures/{each.prefix}{figure.name}.png": figure.png for figure in each.figures}
    replace_report(out, files)
    results = len({result["key"] for section in sections for result in section.results})
    return {"report": str(out / "report.html"), "results": results, "setups": len(sections), "files": list(files)}


def _chapter(section: Section, place: int | None) -> Chapter:
    def exhibits[Exhibit: (Table, Drawing)](
        part: str, numbers: Sequence[int], make: Callable[[int], Exhibit]
    ) -> list[Exhibit]:
        """Those that the plans name. Result files that came without a plan get all that they can fill."""
        if section.plans:
            return [make(number) for number in numbers if any(number in plan[part] for plan in section.plans)]
        return [each for each in map(make, numbers) if each.has_results]

    title = "; ".join(dict.fromkeys(plan["title"] for plan in section.plans)) or "Results"
    # Any linear probe would fill Table 1, which is about ImageNet only if the rest of that study is there too.
    tables = [n for n in PAPER_TABLES if n > 1 or section.plans or "semi_1" in section.protocols]
    return Chapter(
        f"setup-{place}-" if place else "",
        f"Setup {place}: {title}" if place else title,
        _facts(section),
        exhibits("tables", tables, lambda number: PAPER_TABLES[number](section)),
        exhibits("figures", list(PAPER_FIGURES), lambda number: draw(number, section)),
        [table for table in cell_tables(section) if table.rows],
    )


def _facts(section: Section) -> list[tuple[str, str]]:
    defaults = {name: list(value) if isinstance(value, tuple) else value for name, value in flatten(Config()).items()}
    varied = {*AXES, *EXECUTION_SETTINGS, "seed", "mine", "recipe"}
    settings = {
        name: value
        for name, value in section.settings.items()
        if name in ("backbone", "epochs", "batch_size") or (name not in varied and value != defaults.get(name))
    }
    cells = {cell["key"] for cell in section.planned + section.results}
    facts = [
        ("Models", f"{len(section.results)} of {len(cells)} trained"),
        ("Training images", _data(section.train)),
        ("Settings", f"{_listed(settings)}; otherwise the paper's for CIFAR-10"),
    ]
    for name, protocol in section.protocols.items():
        data = ", ".join(f"{role}: {_data(each)}" for role, each in protocol["data"].items())
        facts.append((name, f"{_listed(protocol['options'])}; {data}"))
    outcomes = [each["result"] for result in section.results for each in result["evaluations"].values()]
    if most := max((_total(outcome.get("unreadable", 0)) for outcome in outcomes), default=0):
        facts.append(("Unreadable", f"up to {most:,} images were left out of an evaluation"))
    for part in ("hardware", "versions"):
        if kinds := sorted({_listed(result.get(part, {})) for result in section.results}):
            facts.append((part.title(), "; ".join(kinds)))
    return facts


def _total(counts: int | Record) -> int:
    return counts if isinstance(counts, int) else sum(map(_total, counts.values()))


def _data(facts: Record) -> str:
    return f"{facts['name']} ({facts['images']:,} images, digest {facts['digest'][:6]})"


def _listed(values: Record) -> str:
    return ", ".join(f"{name} = {value}" for name, value in flatten(values).items() if value not in (None, []))


def _markdown(chapter: Chapter) -> str:
    facts = "".join(f"- **{markdown_text(name)}:** {markdown_text(text)}\n" for name, text in chapter.facts)
    parts = [f"## {markdown_text(chapter.title)}\n", facts]
    parts += [table.markdown() for table in chapter.paper_tables]
    parts += [f"![{figure.title}](figures/{chapter.prefix}{figure.name}.png)\n" for figure in chapter.figures]
    return "\n".join(parts + [table.markdown() for table in chapter.cell_tables])
