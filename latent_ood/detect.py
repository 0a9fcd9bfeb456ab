"""Fits an out-of-distribution detector on features or images, and scores new ones with it.

A PATH is a file of features (.npy, .npz, .safetensors, .parquet, .csv), or images: a folder, a zip or tfds:NAME.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from latent_ood import cli, runtime
from latent_ood.detectors import METHODS, parse_method
from latent_ood.embedding import ROLES

if TYPE_CHECKING:
    from latent_ood.api.detector import Detector
    from latent_ood.screening.score import Screened


def _parser() -> cli.Parser:
    parser = cli.Parser("detect", __doc__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=cli.Subcommand)

    fit = commands.add_parser("fit", help="fit and calibrate a detector, and save it")
    fit.add_argument("--reference", required=True, type=cli.source, metavar="PATH", help="in-distribution data")
    fit.add_argument("--out", required=True, type=cli.folder, metavar="DIR", help="the detector's folder")
    fit.add_argument("--calibration", type=cli.source, metavar="PATH", help="data that the network did not train on")
    fit.add_argument("--method", default="knn", metavar="NAME[:OPTION=VALUE]", help=", ".join(METHODS))
    fit.add_argument("--k", type=int, help="the neighbour's rank")
    fit.add_argument("--alpha", type=float, default=0.01, help="the false-alarm rate (0.01)")
    fit.add_argument("--per-class", action="store_true", help="keep the rate within each class")
    fit.add_argument("--threshold-rule", choices=("conformal", "algorithm1"), default="conformal")
    fit.add_argument("--head", type=cli.source, metavar="FILE[:LAYER]", help="the last layer's weights and bias")
    fit.add_argument("--classes", type=lambda text: text.split(","), metavar="A,B", help="the logits' names, in order")
    images = fit.add_argument_group("images")
    images.add_argument("--model", type=cli.source, metavar="WORKDIR_OR_HUB_ID")
    images.add_argument("--seed", type=int, default=0, help="a workdir's seed (0)")
    images.add_argument("--network", help="an open-set workdir's network")
    images.add_argument("--views", type=int, help="how many rotations and flips to average, up to 8")
    images.add_argument("--levels", type=cli.numbers, metavar="BLACK,WHITE", help="such as 0,4095 for 12-bit data")

    score = commands.add_parser("score", help="score inputs with a saved detector")
    score.add_argument("--detector", required=True, type=cli.folder, metavar="DIR")
    score.add_argument("--input", required=True, type=cli.source, metavar="PATH")
    score.add_argument("--out", required=True, type=cli.folder, metavar="scores.csv")
    score.add_argument("--fdr", type=float, help="also flag the batch with at most this share of false discoveries")
    score.add_argument("--html", type=cli.folder, metavar="FILE", help="also write a page of the most outlying")
    score.add_argument("--reference", type=cli.source, metavar="PATH", help="the reference images, if they have moved")

    for command in (fit, score):
        table = command.add_argument_group(
            "features", "Arrays or columns: names, patterns (f*), or numbers from 1 (3-)."
        )
        for role in ROLES:
            table.add_argument(f"--{role}", metavar="NAME")
        table.add_argument("--header", choices=("yes", "no"), help="whether a CSV has one, where that is unclear")
        table.add_argument("--encoding", default="", help="of a CSV that is not Unicode")
    return parser


def _fit(args: argparse.Namespace) -> None:
    from latent_ood.io.detector_folder import require_free
    from latent_ood.io.feature_files import read_head
    from latent_ood.screening.fit import ModelOptions, fit

    method, options = parse_method(args.method + ("" if args.k is None else f":k={args.k}"))
    require_free(args.out)
    choice = ModelOptions(args.model, args.seed, args.network, args.views, args.levels)
    options |= {name: getattr(args, name) for name in ("alpha", "classes", "per_class", "threshold_rule")}
    head = None if args.head is None else read_head(args.head)
    detector = fit(method, args.reference, args.calibration, args.table, choice, head=head, **options)
    detector.save(args.out)
    count, given = len(detector.calibration["scores"]), args.calibration is not None
    limit = "a threshold for each class" if args.per_class else f"threshold {detector.threshold:.6g}"
    own_rows = "rows" if args.threshold_rule == "algorithm1" else "rows left out of the fit"
    rows = "rows of --calibration" if given else own_rows
    if columns := detector.attached.notes["columns"]:
        print(columns)
    print(f"{method}: {limit} at alpha={detector.alpha:g}, from {count} {rows}; saved to {args.out}")
    if "row_scores" in detector.calibration:
        items = len(set(detector.calibration["groups"].tolist()))
        print(f"note: rows that are near copies or share an id count once, which makes {items} items of those {count}")
    if not given and args.model is None and args.threshold_rule == "conformal":
        print("note: if the network trained on these rows, give features of others as --calibration")


def _score(args: argparse.Namespace) -> None:
    from latent_ood.api.detector import load_detector
    from latent_ood.files import replacing
    from latent_ood.screening.outputs import require_free_outputs
    from latent_ood.screening.score import score, summary, write_scores

    outputs = [path for path in (args.out, args.html) if path is not None]
    require_free_outputs(args.out, args.html, [Path(args.input), args.detector])
    detector = load_detector(args.detector)
    screened = score(detector, args.input, args.table, args.fdr)
    lines = summary(detector, screened)
    with replacing(args.out) as partial:  # so that it is both files or neither
        write_scores(partial, screened.columns)
        if args.html is not None:
            _write_page(args, detector, screened, lines)
    print(*lines, f"wrote {' and '.join(map(str, outputs))}", sep="\n")


def _write_page(args: argparse.Namespace, detector: "Detector", screened: "Screened", lines: list[str]) -> None:
    from latent_ood.io.listing import list_images
    from latent_ood.report.outliers import write_outliers

    place, notes = args.reference or detector.attached.notes.get("images"), [f"Method: {detector.method}", *lines]
    if place and not args.reference and not place.startswith("tfds:") and not Path(place).exists():
        place, notes = None, [*notes, "The reference images have moved; give their place as --reference"]
    write_outliers(args.html, screened.columns, screened.listing, list_images(place) if place else None, notes)


def main() -> None:
    args = _parser().parse_args()
    runtime.configure()
    from latent_ood.screening.inputs import TableOptions

    names = {role: getattr(args, role) for role in ROLES if getattr(args, role) is not None}
    args.table = TableOptions(names, {"yes": True, "no": False}.get(args.header), args.encoding)
    {"fit": _fit, "score": _score}[args.command](args)


if __name__ == "__main__":
    cli.run(main)
