"""Trains or resumes every seed of a study, analyses them and writes the report.

Override any config key with --config.KEY=VALUE, as in --config.num_seeds=4.
"""

from latent_ood import cli, cluster, runtime
from latent_ood.settings import load_config
from latent_ood.studies.schema import finalize
from latent_ood.workdir import Workdir


def main() -> None:
    parser = cli.Parser("train", __doc__)
    parser.add_config()
    parser.add_argument("--workdir", required=True, type=cli.folder, help="a new folder, or this run's to resume")
    several = parser.add_argument_group("several processes", "Under srun or mpirun, none of these is needed.")
    several.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    several.add_argument("--num-processes", type=int)
    several.add_argument("--process-id", type=int)
    several.add_argument("--heartbeat", type=int, default=60, metavar="SECONDS", help="until a silent one is lost (60)")
    args, overrides = parser.parse_with_overrides()
    runtime.configure()
    config, workdir = finalize(load_config(args.config), overrides), Workdir(args.workdir)
    workdir.check(config)

    with cluster.joined(args.coordinator, args.num_processes, args.process_id, args.heartbeat, workdir.path) as group:
        from latent_ood.studies.run import train

        if report := train(config, workdir, group):
            print(f"report: {report}")


if __name__ == "__main__":
    cli.run(main)
