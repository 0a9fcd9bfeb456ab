"""The one door to Jinja. Everything that enters a page is escaped."""

from pathlib import Path
from typing import Any

import jinja2


def render(template: str, **context: Any) -> str:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return pages.get_template(template).render(**context)
