"""The public names are those that docs/reference/api.md puts on the site. Each has a whole docstring, which runs."""

import dataclasses
import doctest
import inspect
import pkgutil
import re
import shutil
from functools import cached_property

import numpy as np
import pytest
from conftest import ROOT

import latent_ood as lo
from latent_ood.trained.model import TrainedModel

PAGE = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
NAMES = [
    f"{name}.{member}".rstrip(".")
    for name, members in re.findall(r"^\.\. auto\w+:: ([\w.]+).*\n(?: +:members: (.*))?", PAGE, re.MULTILINE)
    for member in ["", *re.findall(r"\w+", members)]
]
# These also have members that are the library's own. Of any other class, all are public.
PARTLY_PUBLIC = {lo.Detector: "detector", TrainedModel: "model", lo.Embedding: "record"}


def section(text, title):
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", f"{text}\n", re.MULTILINE)
    return found[1] if found else ""


def entries(text, title):
    return re.findall(r"^    \**(\w+):", section(text, title), re.MULTILINE)


def fields(kind):
    return (
        [x.name for x in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else getattr(kind, "_fields", ())
    )


def test_every_exported_name_is_in_the_reference():
    assert not {f"latent_ood.{name}" for name in lo.__all__} - set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_docstring_has_every_part(name):
    public = pkgutil.resolve_name(name)
    text = inspect.cleandoc(public.__doc__ or "")
    assert ">>> " in section(text, "Example")
    if inspect.isfunction(public):
        signature = inspect.signature(public)
        assert entries(text, "Args") == [each for each in signature.parameters if each != "self"]
        assert bool(section(text, "Returns")) == (signature.return_annotation is not None)
        assert entries(text, "Raises")
    elif inspect.isclass(public):
        listed = {*entries(text, "Attributes"), *(x.rpartition(".")[2] for x in NAMES if x.startswith(f"{name}."))}
        members = {each for each in [*fields(public), *vars(public)] if not each.startswith("_")}
        assert listed <= members
        if public in PARTLY_PUBLIC:
            docs = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/**/*.md"))
            members &= set(re.findall(rf"\b{PARTLY_PUBLIC[public]}\.(\w+)", docs))
        assert members <= listed
    else:
        assert isinstance(public, property | cached_property)


@pytest.mark.parametrize("name", NAMES)
def test_a_docstrings_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/stored/workdir_2_shift.zip", "runs/demo")
    example = doctest.DocTestParser().get_doctest(pkgutil.resolve_name(name).__doc__, {"np": np, "lo": lo}, name, "", 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
