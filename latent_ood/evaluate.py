"""Repeats a workdir's analysis and report, with no training.

Override analysis keys with --config.KEY=VALUE, as in --config.analysis.alpha=0.05.
"""

from latent_ood import cli, runtime
from latent_ood.studies.schema import finalize
from latent_ood.workdir import Workdir


def main() -> None:
    parser = cli.Parser("evaluate", __doc__)
    parser.add_argument("--workdir", required=True, type=cli.folder)
    parser.add_argument("--out", type=cli.folder, help="where to write; by default the workdir's report is replaced")
    args, overrides = parser.parse_with_overrides()
    workdir = Workdir(args.workdir)
    config = finalize(workdir.read()[0], overrides)
    workdir.check(config)

    runtime.configure()
    from latent_ood.studies.run import evaluate

    print(f"report: {evaluate(config, workdir, args.out or workdir.path)}")


if __name__ == "__main__":
    cli.run(main)
