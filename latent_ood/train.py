"""Trains or resumes every seed of a study, analyses them and writes the report.

Override any config key with --config.KEY=VALUE, as in --config.num_seeds=4.
"""

from latent_ood import cli, runtime
from latent_ood.settings import load_config
from latent_ood.studies.schema import finalize
from latent_ood.workdir import Workdir


def main() -> None:
    parser = cli.Parser("train", __doc__)
    parser.add_config()
    parser.add_argument("--workdir", required=True, type=cli.folder, help="a new folder, or this run's to resume")
    args, overrides = parser.parse_with_overrides()
    config, workdir = finalize(load_config(args.config), overrides), Workdir(args.workdir)
    workdir.check(config)

    runtime.configure()
    from latent_ood.studies.run import train

    print(f"report: {train(config, workdir)}")


if __name__ == "__main__":
    cli.run(main)
