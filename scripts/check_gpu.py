"""Checks and times everything that runs on a GPU, within a time limit, from a bare checkout with no data or network.

    pip install ".[cuda13,test]" torch "pytorch-ood==0.4.*"
    python scripts/check_gpu.py --json=gpu.json

First the kernels, networks and detectors are held to float64, and the demo is trained and analysed. Then the GPU rows
of the benchmark are timed. All inputs are synthetic. A step that fails or runs out of time is recorded as such, and the
rest go on. The exit status is 0 only if all passed. For an offline machine, see `check_gpu_requirements.txt`.
"""

import argparse
import re
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))
sys.path.append(str(ROOT / "tests"))

from support import installation
from support.worker import FAILED

_REQUIREMENTS = Path(__file__).with_name("check_gpu_requirements.txt")
# What that file takes for granted.
_USUAL = (
    "filelock flatbuffers flax jax jaxtyping jinja2 matplotlib numpy optax orbax-checkpoint pandas pillow pytest "
    "safetensors scikit-learn scipy threadpoolctl tqdm wrapt"
)
_PEERS = ("torch", "pytorch-ood")


def require_packages() -> None:
    listed = re.findall(r"^[\w-]+", _REQUIREMENTS.read_text(), re.MULTILINE)
    absent = installation.missing(dict.fromkeys([*_USUAL.split(), *listed, *_PEERS]))
    if set(absent) - set(_PEERS):
        sys.exit(f"not installed: {', '.join(absent)}. See {_REQUIREMENTS}")
    if absent:
        print(f"not installed: {', '.join(absent)}. The peers that need them are skipped", flush=True)


def check(args: argparse.Namespace, folder: Path, began: float) -> dict[str, dict]:
    """Each step's result, by name."""
    # Only now, when a missing package has been named, and in this order, so that JAX finds its settings.
    from benchmarks import gpu, harness

    gpu.set_environment(args.small)
    from gpu_checks import plan, schedule

    from latent_ood.files import write_json

    inputs, machine = harness.Inputs(None, folder, args.small), plan.machine(args.small)
    exactness, timings = (
        [[step for step in lane if re.search(args.match, step.name)] for lane in lanes]
        for lanes in (plan.exactness(inputs), [plan.timings(inputs)])
    )
    if not (names := [step.name for lane in (*exactness, *timings) for step in lane]):
        sys.exit(f"no step matches {args.match.pattern!r}")
    steps = {name: {"status": "not run"} for name in (machine.name, *names)}

    def save() -> None:
        if args.json:
            passed, seconds = all(x["status"] == "passed" for x in steps.values()), round(time.monotonic() - began, 1)
            facts = {"passed": passed, "seconds": seconds, "data": "synthetic", "small": args.small}
            write_json(args.json, facts | {"steps": steps})

    save()
    # Each stage must end by this share of the time. What one leaves goes to the next.
    for lanes, share in (([[machine]], 0.15), (exactness, 0.6), (timings, 1)):
        with closing(schedule.run(lanes, began + share * args.seconds)) as results:
            for result in results:
                steps[result["name"]] = result
                save()
                print(harness.described(result, steps[machine.name].get("gflops")), flush=True)
        if steps[machine.name]["status"] == FAILED:  # there is no GPU to check
            break
    return steps


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the results here, after each step")
    parser.add_argument("--seconds", type=float, default=520, help="the time limit (520)")
    parser.add_argument("--match", type=re.compile, default="", help="only the steps whose name has this pattern")
    parser.add_argument("--small", action="store_true", help="rehearse at a tiny size, on the CPU")
    args = parser.parse_args()
    installation.require_one_cudnn()
    require_packages()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the steps' processes are ended
    with tempfile.TemporaryDirectory() as folder:
        steps = check(args, Path(folder), began)
    if unpassed := [
        f"{name} ({step['status']})" for name, step in steps.items() if step["status"] not in ("passed", "not run")
    ]:
        sys.exit(f"did not pass: {'; '.join(unpassed)}")
    print(f"all {len(steps)} steps passed")


if __name__ == "__main__":
    main()
