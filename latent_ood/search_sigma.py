"""Trains a shift study at several noise levels, and plots accuracy on its validation set.

Override any other config key with --config.KEY=VALUE. The same command resumes.
"""

import argparse
import math
from contextlib import suppress

from latent_ood import cli, runtime
from latent_ood.settings import finalize, load_config
from latent_ood.studies import find_study

EXAMPLES = """
Try three noise levels on the demo's synthetic images:
  %(prog)s --config=demo --workdir=runs/sigma --sigmas=0,0.4,0.8
"""


def noise_levels(text: str) -> list[float]:
    with suppress(ValueError):
        sigmas = [float(item) for item in text.strip("()[]").split(",")]
        if all(0 <= sigma < math.inf for sigma in sigmas):
            return sigmas
    raise argparse.ArgumentTypeError(f"give numbers from 0 with commas between them, not {text!r}")


def main() -> None:
    parser = cli.Parser("search_sigma", __doc__, EXAMPLES)
    parser.add_config()
    parser.add_argument("--workdir", required=True, type=cli.folder, help="gets a workdir for each level")
    parser.add_argument(
        "--sigmas", type=noise_levels, default="0,0.2,0.4,0.6,0.8,1,1.2,1.4", help="default: %(default)s"
    )
    args, overrides = parser.parse_with_overrides()
    if "train.noise_sigma" in overrides:
        parser.error("the search sets train.noise_sigma itself; give the levels as --sigmas")
    runtime.configure()
    config = finalize(load_config(args.config), overrides)
    if config.study != "shift":
        parser.error("only a shift study has a noise level")

    from latent_ood.experiment.sweep import search_sigma

    accuracies = search_sigma(find_study(config.study), config, args.sigmas, args.workdir)
    for sigma, accuracy in accuracies.items():
        print(f"sigma {sigma:<5g} mean class accuracy {accuracy:.1%}")
    print(f"best: --config.train.noise_sigma={accuracies.idxmax():g}\nplot: {args.workdir / 'sigma_search.png'}")


if __name__ == "__main__":
    cli.run(main)
