"""Out-of-distribution detection: screen data, judge a batch, and run many-seed studies."""

import importlib
import sys

from latent_ood import __version__, cli

COMMANDS = {
    "detect": "fit a detector, give a verdict on a batch, or compare detectors",
    "train": "train or resume every seed of a study, and write its report",
    "evaluate": "repeat a study's analysis and report, with no training",
    "sweep": "run a study at several values of any config keys",
    "search_sigma": "choose a shift study's noise level on its validation set",
    "download": "fetch a public dataset, and verify it",
}

EXAMPLES = """
Fit a detector to a folder of images, and judge another folder with it:
  %(prog)s detect fit --reference=known --out=detector
  %(prog)s detect score --detector=detector --input=today --out=scores.csv

Run a small study on synthetic images:
  %(prog)s train --config=demo --workdir=runs/demo

See a command's flags and examples:
  %(prog)s detect fit --help
"""


def _dispatch() -> None:
    listed = "".join(f"\n  {name:<14}{summary}" for name, summary in COMMANDS.items())
    parser = cli.Parser("", f"{__doc__}\n\ncommands:{listed}", EXAMPLES)
    parser.usage = "%(prog)s [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those above")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).command
    del sys.argv[1]
    importlib.import_module(f"latent_ood.{name}").main()


def main() -> None:
    """The `latent-ood` script."""
    cli.run(_dispatch)


if __name__ == "__main__":
    main()
