"""Runs a study at every combination of some keys' values, and writes one table and plot of them all.

Override any other config key with --config.KEY=VALUE. The same command resumes, and more values train only what is new.
"""

import argparse
import re

from latent_ood import cli, runtime
from latent_ood.settings import load_config
from latent_ood.studies import find_study

EXAMPLES = """
Try two lengths of training at each of two widths:
  %(prog)s --config=demo --workdir=runs/sweep \\
      --over train.epochs=6,12 --over model.width=4,8

Write a tuple in brackets:
  %(prog)s --config=demo --workdir=runs/ranks --over "analysis.k=(1,10),(50)"
"""


def key_and_values(text: str) -> tuple[str, list[str]]:
    key, _, values = text.partition("=")
    items = [item.strip() for item in re.split(r",(?![^(]*\))", values)]  # at commas outside brackets
    if not values or len(set(items)) < len(items):
        raise argparse.ArgumentTypeError(f"give KEY=A,B with different values, and tuples in brackets, not {text!r}")
    return key.removeprefix("config."), items


def main() -> None:
    parser = cli.Parser("sweep", __doc__, EXAMPLES)
    parser.add_config()
    parser.add_argument("--workdir", required=True, type=cli.folder, help="gets a workdir for each combination")
    parser.add_argument("--over", required=True, type=key_and_values, action="append", metavar="KEY=A,B")
    args, overrides = parser.parse_with_overrides()
    if len(grid := dict(args.over)) < len(args.over) or grid.keys() & overrides.keys():
        parser.error("give each key once, either with --over or as --config.KEY")
    runtime.configure()
    config = load_config(args.config)

    from latent_ood.experiment.sweep import sweep

    print(sweep(find_study(config.study), config, overrides, grid, args.workdir))


if __name__ == "__main__":
    cli.run(main)
