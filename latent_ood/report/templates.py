"""The one door to Jinja. Everything that enters a page is escaped."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from jinja2.bccache import Bucket

from latent_ood import runtime


class _Compiled(jinja2.FileSystemBytecodeCache):
    """Compiling a template takes far longer than filling it in."""

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):  # a full cache must not cost the page
            super().dump_bytecode(bucket)


def render(template: str, **context: Any) -> str:
    folder = runtime.cache_folder(f"templates-{jinja2.__version__}")  # Jinja itself notices a changed template
    compiled = _Compiled(str(folder)) if folder else None
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, bytecode_cache=compiled)
    return pages.get_template(template).render(**context)
