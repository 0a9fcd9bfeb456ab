"""The tables of docs/results/verdict.md, and its worked example.

    python -m venv alibi && alibi/bin/pip install alibi-detect torch
    python scripts/check_verdict.py --data=DATA --cifar=runs/cifar10 --mstar=runs/mstar --peer=alibi/bin/python

DATA holds cifar10, cifar100, tiny-imagenet-200 and textures, with a folder for each class, and mstar10 and mstar30.
The workdirs are of the configs `cifar10_cpu` and `mstar`. alibi-detect needs NumPy 1, and so a Python of its own.
The published network is in pretrained_models/ of github.com/akamaster/pytorch_resnet_cifar10.
"""

import warnings
from pathlib import Path

import pandas as pd
import support
from support.inputs import CACHE, Inputs
from verdicts import example, parts, peers, rates, whole

_TABLES = {
    "alarms": rates.alarms,
    "tail": rates.tail,
    "mix": rates.mix,
    "power": rates.power,
    "unknown": whole.unknown,
    "shifted": whole.shifted,
    "errors": whole.errors,
    "peers": peers.alarms,
    "example": example.example,
}


def main() -> None:
    parser = support.parser(__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(_TABLES)}; or all")
    parser.add_argument("--data", type=Path, help="with --small, synthetic rows stand in")
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--mstar", type=Path)
    parser.add_argument("--peer", help="a Python that has alibi-detect and torch")
    parser.add_argument("--published", type=Path, help="resnet20-12fca82f.th, a second network; it needs --peer")
    parser.add_argument("--part", choices=parts.PARTS, default="test")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--cache", type=Path, default=CACHE / "verdict")
    flags = parser.parse_args()
    if unknown := set(flags.tables) - set(_TABLES):
        parser.error(f"there is no table {min(unknown)}")
    if not flags.small and not (flags.data and flags.cifar and flags.mstar):
        parser.error("give --data, --cifar and --mstar")
    if flags.published and not flags.peer:
        parser.error("--published needs --peer, whose torch reads it")
    inputs = Inputs.of(flags.data, flags.cache, flags.small)
    setup = parts.Setup(inputs, flags.part, flags.method, flags.cifar, flags.mstar, flags.published, flags.peer)
    warnings.filterwarnings("ignore", module="latent_ood")
    for name in flags.tables or _TABLES:
        found = _TABLES[name](setup)
        text = found.round(1).to_string(na_rep="") if isinstance(found, pd.DataFrame) else found
        print(f"## {name}: {(_TABLES[name].__doc__ or '').splitlines()[0]}\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
