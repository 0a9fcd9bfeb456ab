"""Times this project against its peers, in turns, in one run, and checks that the answers agree.

    pip install ".[benchmark]" torch timm "pytorch-ood==0.4.*"
    python scripts/benchmark.py --data=DATA --json=benchmark.json

DATA holds `mstar10` and `ucmerced`. Real latents are made from them once, in about half an hour of one core. Without
it, points and images are synthetic. Each side runs in a process of its own, with every core, while the others wait.
A peer that is not installed is skipped. On a GPU, install ".[cuda13,benchmark]".
"""

import argparse
import importlib
import json
import re
import sys
from pathlib import Path

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))
sys.path.append(str(ROOT / "tests"))

import platformdirs
from benchmarks import harness
from support import installation

GROUPS = ("knn", "detectors", "training", "embedding", "features", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)}; by default all but gpu")
    parser.add_argument("--match", default="", help="only the cases whose name has this pattern")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path, default=platformdirs.user_cache_path("latent_ood") / "benchmark")
    parser.add_argument("--rounds", type=int, default=3, help="warm timings of each side; long cases take fewer")
    parser.add_argument("--small", action="store_true", help="rehearse at a tiny size, on the CPU, with no download")
    parser.add_argument("--json", type=Path, help="also write the results here, after each case")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no group {min(unknown)!r}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    installation.require_one_cudnn()

    inputs = harness.Inputs.of(args.data, args.cache, args.small)
    source = "real" if args.data else "synthetic"
    results = {"machine": harness.machine(args.small), "data": source, "small": args.small, "cases": []}
    print(results["machine"], f"{source} data", flush=True)
    for group in sorted(args.groups or GROUPS[:-1], key=GROUPS.index):  # gpu last: it changes the environment
        cases = importlib.import_module(f"benchmarks.{group}").cases(inputs)
        for result in harness.run((case for case in cases if re.search(args.match, case.name)), args.rounds):
            results["cases"].append({"group": group} | result)
            print(harness.described(result, results["machine"]["gflops"]), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=2))
    if failed := [case["name"] for case in results["cases"] if case["status"] != "passed"]:
        sys.exit(f"answers are wrong or differ, or a side failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
