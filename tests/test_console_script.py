import importlib
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from conftest import ROOT

import latent_ood as lo
from latent_ood import runtime
from latent_ood.__main__ import COMMANDS, main

PAGES = ["", *COMMANDS, "detect fit", "detect score", "detect compare"]


@pytest.fixture
def script(tmp_path, environment):
    """Runs a command line, with a `latent-ood` like the one that an installer makes of pyproject.toml."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["latent-ood"].split(
        ":"
    )
    (tmp_path / "latent-ood").write_text(f"import sys, {module}\nsys.exit({module}.{function}())\n")

    def run(line, *options):
        words = [sys.executable, *options, *line.removeprefix("python ").split()]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")

    return run


@pytest.mark.parametrize("start", ["latent-ood ", "python -m latent_ood ", "python -m latent_ood."])
def test_help_and_messages_name_a_command_as_it_was_typed(script, start):
    shown = script(f"{start}detect fit --help").stdout
    assert shown.startswith(f"usage: {start}detect fit ") and f"  {start}detect fit --reference=known" in shown
    refused = script(f"{start}train --config=sample --workdir=run")
    assert refused.returncode == 2 and f"{start}download sample --out=" in refused.stderr


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_waits_for_no_slow_import(script, name):
    result = script(f"latent-ood {name} --help", "-X", "importtime")
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert result.returncode == 0 and "argparse" in imported
    assert not imported & {"jax", "flax", "pandas", "scipy", "matplotlib"}


def test_the_script_lists_its_commands_and_refuses_others(script):
    assert all(f"\n  {name} " in script("latent-ood").stdout for name in ("train", "download"))
    assert script("latent-ood --version").stdout == f"{lo.__version__}\n"
    refused = script("latent-ood fit --out=detector")
    [line] = refused.stderr.splitlines()
    assert refused.returncode == 2 and line.startswith("error: ") and "'fit'" in line and "detect" in line


def test_every_module_that_runs_is_a_command():
    runs = {path.stem for path in ROOT.glob("latent_ood/*.py") if '__name__ == "__main__"' in path.read_text("utf-8")}
    assert runs - {"__main__"} == set(COMMANDS)


class Accepted(Exception):
    """Every flag was understood, and the work would start."""


@pytest.mark.parametrize("page", PAGES)
def test_each_help_shows_examples_whose_flags_are_accepted(page, monkeypatch, capsys):
    def accept(*arguments):
        raise Accepted

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        main()

    monkeypatch.setattr("latent_ood.cli.run", lambda command: command())
    monkeypatch.setattr(runtime, "configure", accept)
    monkeypatch.setattr(importlib.import_module("latent_ood.download"), "download", accept)
    with pytest.raises(SystemExit, match="0"):
        run(f"latent-ood {page} --help")
    examples = re.findall(r"^ +(latent-ood .*)", capsys.readouterr().out.replace("\\\n", ""), re.MULTILINE)
    assert examples and all(line.startswith(f"latent-ood {page}") for line in examples)
    for line in examples:
        with pytest.raises(SystemExit if line.endswith("--help") else Accepted):
            run(line)
