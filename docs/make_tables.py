"""Fill the tables of learning.md from the studies' curves: `python -m docs.make_tables`."""

import re
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from benchmarks.learning import read_lines, table_of

PAGE = Path(__file__).with_name("learning.md")


def _last_values(names: list[str]) -> str:
    """A column for each study, with every arm's mean and range over the seeds."""
    table: dict[str, list[str]] = {"": [line.label for line in read_lines(names[0])]}
    for name in names:
        lasts = ([values[-1] for _, values in line.curves] for line in read_lines(name))
        table[f"`{name}`"] = [f"{fmean(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in lasts]
    return tabulate(table, "keys", "github", disable_numparse=True)


def _table(names: list[str]) -> str:
    return table_of(names[0]) if len(names) == 1 else _last_values(names)


def page() -> str:
    """The page, with a table under each comment that names a study, or several."""
    return re.sub(
        r"(<!-- study (.+) -->\n)(\|.*\n)*",
        lambda found: f"{found[1]}{_table(found[2].split())}\n",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
