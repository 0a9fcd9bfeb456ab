"""The site. From the repository's root, run `sphinx-build -c docs . build/site`.

The pages are plain Markdown, so that a repository's viewer shows them too. What only Sphinx reads is added here.
"""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx

import latent_ood

project = html_title = "latent_ood"
release = latent_ood.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
exclude_patterns = [".*", "build", "DATA", "runs"]  # which need not be searched
myst_heading_anchors = 3
nitpicky = True
smartquotes_action = "D"  # dashes only, since quoted text is often a value to type

default_role = "code"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_member_order = "bysource"
add_module_names = False
napoleon_use_ivar = True
napoleon_attr_annotations = False

html_theme = "furo"
html_show_copyright = html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]


def _add_directives(app: Sphinx, page: str, source: list[str]) -> None:
    """A comment that starts with `rst` holds directives. The README's table of pages is the navigation."""
    source[0] = re.sub(r"(?s)<!--rst\n(.*?)-->", r"```{eval-rst}\n\1```", source[0])
    if page == root_doc:
        for caption, links in re.findall(r"(?m)^\| ([\w ]+) \| (\[.*) \|$", source[0].partition("## Documentation")[2]):
            entries = "\n".join(f"{title} <{path}>" for title, path in re.findall(r"\[(.*?)\]\((.*?)\.md\)", links))
            source[0] += f"\n```{{toctree}}\n:caption: {caption}\n:hidden:\n\n{entries}\n```\n"


def _add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_directives)
    app.connect("build-finished", _add_index)
