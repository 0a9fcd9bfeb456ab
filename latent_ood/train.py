"""Trains or resumes every seed of a study, analyses them, writes the report and prints its main results.

Override any config key with --config.KEY=VALUE, as in --config.num_seeds=4.
"""

from latent_ood import cli, cluster, runtime
from latent_ood.settings import finalize, load_config
from latent_ood.studies import find_study
from latent_ood.workdir import Workdir

EXAMPLES = """
Run a small study on synthetic images, in about a minute:
  %(prog)s --config=demo --workdir=runs/demo

Train 50 seeds, one on each GPU at a time. The same command resumes:
  %(prog)s --config=sample --config.data.root=DATA/sample \\
      --config.train.dtype=bfloat16 --workdir=runs/sample

Use a config file of your own, and override one of its keys:
  %(prog)s --config=mine.py --config.num_seeds=4 --workdir=runs/mine
"""


def main() -> None:
    parser = cli.Parser("train", __doc__, EXAMPLES)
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
        from latent_ood.experiment.jobs import summary, train

        if report := train(study := find_study(config.study), config, workdir, group):
            print(summary(study, report))


if __name__ == "__main__":
    cli.run(main)
