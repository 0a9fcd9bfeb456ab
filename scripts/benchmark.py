"""Times this project against its peers, in turns, in one run, and checks that the answers agree.

    pip install ".[benchmark]" torch timm "pytorch-ood==0.4.*"
    python scripts/benchmark.py --data=DATA --json=benchmark.json

DATA holds `mstar10` and `ucmerced`. Real latents are made from them once, in about ten minutes of one core. Without
it, points and images are synthetic. Each side runs in a process of its own, with every core, while the others wait.
A peer that is not installed is skipped. On a GPU, install ".[cuda13,benchmark]".
"""

import asyncio
import importlib
import re
import sys
from functools import partial
from pathlib import Path

import support
from support import harness, machine, tables
from support.inputs import CACHE, Inputs

from latent_ood.files import write_json, write_text

GROUPS = ("knn", "detectors", "training", "embedding", "features", "gpu")


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)}; by default all but gpu")
    parser.add_argument("--match", default="", help="only the cases whose name has this pattern")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path, default=CACHE / "benchmark")
    parser.add_argument("--alibi", type=Path, help="the Python of an environment with alibi-detect and PyTorch")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier release, to time commands against")
    parser.add_argument("--rounds", type=int, default=3, help="warm timings of each side; long cases take fewer")
    parser.add_argument("--json", type=Path, help="also write the results here, after each case")
    parser.add_argument("--tables", type=Path, help="also write them here, as the docs' tables")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no group {min(unknown)!r}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    machine.require_one_cudnn()

    inputs, facts = Inputs.of(args.data, args.cache, args.small), machine.host(args.small)
    inputs = inputs._replace(
        alibi=args.alibi and args.alibi.absolute(), release=args.release and args.release.resolve()
    )
    results = {"machine": facts, "data": "real" if args.data else "synthetic", "small": args.small, "cases": []}
    print(facts, f"{results['data']} data", flush=True)

    def record(group: str, result: harness.Result) -> None:
        results["cases"].append({"group": group} | result)
        print(harness.described(result, facts), flush=True)
        if args.json:
            write_json(args.json, results)
        if args.tables:
            write_text(args.tables, tables.markdown(results["cases"]))

    for group in sorted(args.groups or GROUPS[:-1], key=GROUPS.index):
        module = importlib.import_module(f"benchmarks.{group}")
        if group == "gpu":  # last, since it changes the environment
            module.set_environment(args.small)
            facts.update(module.card(args.small))
            print(facts["device"], flush=True)
        cases = [case for case in module.cases(inputs) if re.search(args.match, case.name)]
        asyncio.run(harness.run(cases, partial(record, group), args.rounds))
    if failed := [case["name"] for case in results["cases"] if case["status"] != harness.PASSED]:
        sys.exit(f"answers are wrong or differ, or a side failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
