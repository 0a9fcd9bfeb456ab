"""Fits an out-of-distribution detector on features or images, scores new ones with it, and compares detectors."""

import sys
from typing import Any

from latent_ood import cli, runtime
from latent_ood.detectors import METHODS
from latent_ood.embedding import ROLES
from latent_ood.plugins import named_code, names_code

EXAMPLES = """
Fit a detector, and judge a new batch with it:
  %(prog)s fit --reference=known --out=detector
  %(prog)s score --detector=detector --input=today --out=scores.csv

See which detector finds your outliers best:
  %(prog)s compare --reference=known --outliers=unknown
"""

FIT_EXAMPLES = """
From a folder of images, with a pretrained network and no training:
  %(prog)s --reference=known --alpha=0.05 --out=detector

From your network's features, with held-out ones for the threshold:
  %(prog)s --reference=train.npy --calibration=validation.npy --out=detector

With a method of your choice:
  %(prog)s --reference=train.csv --method=mahalanobis:normalize --out=detector
"""

SCORE_EXAMPLES = """
Score each input, and write the verdict as a page:
  %(prog)s --detector=detector --input=today --out=scores.csv --html=today.html

As a daily check, which exits with status 3 on an alarm:
  %(prog)s --detector=detector --input=today.npy --out=scores.csv \\
      --history=history --fail-on-drift
"""

COMPARE_EXAMPLES = """
Against inputs that should be flagged:
  %(prog)s --reference=known --outliers=unknown --out=table.csv

With no outliers, by leaving out each class in turn:
  %(prog)s --reference=labelled.npz --method=auto --method=knn
"""

_PATHS = """A PATH is a file of features (.npy, .npz, .safetensors, .parquet, .csv),
or images: a folder, a zip or tfds:NAME."""


def _add_reference(command: cli.Subcommand) -> None:
    command.add_argument("--reference", required=True, type=cli.source, metavar="PATH", help="in-distribution data")
    command.add_argument(
        "--calibration", type=cli.source, metavar="PATH", help="data that the network did not train on"
    )
    command.add_argument("--head", type=cli.source, metavar="FILE[:LAYER]", help="the last layer's weights and bias")
    command.add_argument(
        "--classes", type=lambda text: text.split(","), metavar="A,B", help="the logits' names, in order"
    )
    unfitted = "fit no classifier to labels that are not the model's"
    command.add_argument("--no-own-classes", action="store_false", dest="own_classes", help=unfitted)
    images = command.add_argument_group("images")
    images.add_argument("--model", type=cli.source, metavar="WORKDIR_OR_HUB_ID", help="(facebook/dinov2-small)")
    images.add_argument("--seed", type=int, default=0, help="a workdir's seed (0)")
    images.add_argument("--network", help="an open-set workdir's network")
    images.add_argument("--views", type=int, help="how many rotations and flips to average, up to 8")
    images.add_argument("--levels", type=cli.numbers, metavar="BLACK,WHITE", help="such as 0,4095 for 12-bit data")


def _parser() -> cli.Parser:
    parser = cli.Parser("detect", f"{__doc__}\n\n{_PATHS}", EXAMPLES)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=cli.Subcommand)

    def add(name: str, summary: str, examples: str) -> cli.Subcommand:
        return commands.add_parser(
            name, help=summary, description=f"{summary.capitalize()}.\n\n{_PATHS}", examples=examples
        )

    fit = add("fit", "fit and calibrate a detector, and save it", FIT_EXAMPLES)
    _add_reference(fit)
    fit.add_argument("--out", required=True, type=cli.folder, metavar="DIR", help="the detector's folder")
    methods = f"{', '.join(METHODS)}, or your own as FILE.py:NAME"
    fit.add_argument("--method", metavar="NAME[:OPTION=VALUE]", help=f"{methods} (auto)")
    fit.add_argument("--k", type=int, help="the neighbour's rank; with no --method, it selects knn")
    fit.add_argument("--alpha", type=float, default=0.01, help="the false-alarm rate (0.01)")
    fit.add_argument("--per-class", action="store_true", help="keep the rate within each class")
    fit.add_argument("--threshold-rule", choices=("conformal", "algorithm1"), default="conformal")

    score = add("score", "give a verdict on a batch, and score its inputs", SCORE_EXAMPLES)
    score.add_argument(
        "--detector", required=True, type=cli.folder, metavar="DIR", dest="folder", help="what fit saved"
    )
    score.add_argument("--method", metavar="FILE.py:NAME", help="its code, if the detector is your own")
    score.add_argument("--input", required=True, type=cli.source, metavar="PATH", dest="source", help="the batch")
    score.add_argument("--out", required=True, type=cli.folder, metavar="scores.csv", help="gets a row for each input")
    score.add_argument("--fdr", type=float, help="also flag the batch with at most this share of false discoveries")
    score.add_argument("--html", type=cli.folder, metavar="FILE", help="also write the verdict as a page")
    score.add_argument("--images", type=cli.folder, metavar="DIR", help="the page's pictures, if ids are paths in it")
    score.add_argument("--reference", type=cli.source, metavar="PATH", help="the reference images, if they have moved")
    score.add_argument("--json", type=cli.folder, metavar="FILE", help="also write the verdict for a program")
    score.add_argument("--history", type=cli.folder, metavar="DIR", help="keep and plot the verdicts of many batches")
    score.add_argument("--fail-on-drift", action="store_true", help="exit with status 3 if the batch raises an alarm")

    compare = add("compare", "try every detector on your data, in one table", COMPARE_EXAMPLES)
    _add_reference(compare)
    repeated: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    stand_ins = "data that should be flagged; without it, each class is left out in turn"
    compare.add_argument("--outliers", type=cli.source, metavar="PATH", help=stand_ins, **repeated)
    chosen = "as for fit, or all (the default); your own alone joins all"
    compare.add_argument("--method", dest="methods", metavar="NAME[:OPTION=VALUE]", help=chosen, **repeated)
    compare.add_argument("--alpha", type=float, default=0.05, help="the false-alarm rate (0.05)")
    compare.add_argument("--out", type=cli.folder, metavar="table.csv", help="also write the table")

    for command in (fit, score, compare):
        command.add_argument("--module", metavar="FILE.py:NAME", help="the model's Flax module, if it is your own")
        table = command.add_argument_group(
            "features", "Arrays or columns: names, patterns (f*), or numbers from 1 (3-)."
        )
        for role in ROLES:
            table.add_argument(f"--{role}", metavar="NAME")
        table.add_argument("--header", choices=("yes", "no"), help="whether a CSV has one, where that is unclear")
        table.add_argument("--encoding", default="", help="of a CSV that is not Unicode")
    return parser


def _method(text: str) -> Any:
    return named_code(text) if names_code(text) else text


def main() -> None:
    flags = vars(_parser().parse_args())
    runtime.configure()
    runtime.collect_rarely()
    from latent_ood.screening import inputs

    names = {role: name for role in ROLES if (name := flags.pop(role)) is not None}
    table = inputs.TableOptions(names, {"yes": True, "no": False}.get(flags.pop("header")), flags.pop("encoding"))
    command, status = flags.pop("command"), 0
    if command == "fit":
        from latent_ood.screening.fit import fit

        lines = fit(_method(flags.pop("method")), table=table, **flags)
    elif command == "score":
        from latent_ood.screening.score import score

        lines, status = score(method=_method(flags.pop("method")), table=table, **flags)
    else:
        from latent_ood.screening.compare import compare

        lines = compare(list(map(_method, flags.pop("methods"))), table=table, **flags)
    print(*lines, sep="\n")
    if status:
        sys.exit(status)


if __name__ == "__main__":
    cli.run(main)
