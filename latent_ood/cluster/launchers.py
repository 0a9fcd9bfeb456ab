"""What `mpirun` or `srun` tells a process about its job."""

from collections.abc import Mapping
from typing import NamedTuple

from latent_ood.errors import InputError


class Launch(NamedTuple):
    rank: int
    size: int
    on_one_machine: bool = False
    job: str = ""  # tells apart jobs that run at the same time; a later one may have the same name


def detect(environment: Mapping[str, str]) -> Launch | None:
    """None, unless a launcher started this process with others."""
    try:
        # Open MPI first: inside a Slurm job, its processes inherit the variables of the step that runs its daemons.
        if "OMPI_COMM_WORLD_SIZE" in environment:
            if (size := int(environment["OMPI_COMM_WORLD_SIZE"])) > 1:
                rank, here = (int(environment[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "LOCAL_SIZE"))
                return Launch(rank, size, here == size, environment.get("PMIX_NAMESPACE", ""))
        elif (size := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            rank, machines = int(environment["SLURM_PROCID"]), int(environment["SLURM_STEP_NUM_NODES"])
            return Launch(rank, size, machines == 1, f"{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}")
    except (KeyError, ValueError) as error:
        raise InputError(f"a variable of mpirun or srun is missing or not a number: {error}") from error
    return None
