"""Repeats a workdir's analysis and report, with no training.

Override analysis keys with --config.KEY=VALUE, as in --config.analysis.alpha=0.05. If the analysis needs your
own module, detector or arrays, give the --config and overrides that `train` had.
"""

from latent_ood import cli, runtime
from latent_ood.settings import finalize, load_config
from latent_ood.studies import find_study
from latent_ood.workdir import Workdir

EXAMPLES = """
Write the report for another false-alarm rate, and keep the first:
  %(prog)s --workdir=runs/demo --config.analysis.alpha=0.05 --out=runs/alpha5

Try other detectors on the trained seeds:
  %(prog)s --workdir=runs/demo --config.analysis.detectors=auto,vim
"""


def main() -> None:
    parser = cli.Parser("evaluate", __doc__, EXAMPLES)
    parser.add_argument("--workdir", required=True, type=cli.folder, help="a folder that `train` wrote")
    parser.add_argument("--out", type=cli.folder, help="where to write; by default the workdir's report is replaced")
    parser.add_config(required=False)
    args, overrides = parser.parse_with_overrides()
    runtime.configure()
    workdir = Workdir(args.workdir)
    stored, _ = workdir.read()
    config = finalize(load_config(args.config) if args.config else stored, overrides)
    workdir.check(config)

    from latent_ood.experiment.jobs import evaluate, summary

    study = find_study(config.study)
    print(summary(study, evaluate(study, config, workdir, args.out or workdir.path)))


if __name__ == "__main__":
    cli.run(main)
