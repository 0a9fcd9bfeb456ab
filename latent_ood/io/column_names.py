"""What a column's name suggests, and how columns are named in flags and in messages."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from latent_ood.embedding import ROLES

# The names that need no flag, in any letter case. pandas gives its index no name, or "Unnamed: 0" once read back.
_USUAL = re.compile(
    r"(?P<logits>logits?[\W_]*\d*)|(?P<groups>groups?([_ ]id)?)|(?P<labels>labels|target|(label|class)([_ ](id|name))?)"
    r"|(?P<ids>ids?|\w+[_ ]id|file([_ ]?(name|path))?|path|name|image|index|unnamed: 0|)"
)


def usual_role(name: str) -> str | None:
    return match.lastgroup if (match := _USUAL.fullmatch(name.casefold())) else None


def stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def chosen(names: Sequence[str], choice: str) -> list[int]:
    """The places of the columns that `choice` lists: names, patterns such as `f*`, or numbers from 1 such as `2-9`."""
    places: list[int] = []
    for item in [] if choice == "none" else [choice] if choice in names else map(str.strip, choice.split(",")):
        found = [place for place, name in enumerate(names) if name == item]
        if not found and (span := re.fullmatch(r"(\d+)(?:-(\d*))?", item)):
            last = span[1] if span[2] is None else span[2] or len(names)
            found = list(range(int(span[1]) - 1, int(last))) if 1 <= int(span[1]) <= int(last) <= len(names) else []
        places += found or [place for place, name in enumerate(names) if fnmatchcase(name.lower(), item.lower())]
    return places


def with_hints(names: Sequence[str], choices: Mapping[str, str], hints: Mapping[str, str]) -> dict[str, str]:
    fitting = {role: hint for role, hint in hints.items() if role in ROLES and (hint == "none" or chosen(names, hint))}
    return fitting | dict(choices)


def listing(names: Sequence[str]) -> str:
    """A numbered series as its ends. A long list loses its middle, but no name that suggests another role."""
    series = [list(run) for _, run in groupby((name or "(unnamed)" for name in names), stem)]
    items = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(run) for run in series]
    if len(items) > 8:
        items[4:-1] = [item for item, _ in groupby(item if usual_role(item) else "..." for item in items[4:-1])]
    return ", ".join(items) + (f" ({len(names)} columns)" if len(names) > 2 else "")
