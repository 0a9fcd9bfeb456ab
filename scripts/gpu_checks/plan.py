"""The steps of `check_gpu.py`, and their sizes."""

import json
from functools import partial

import pandas as pd
from benchmarks import gpu
from support.harness import FAILED, PASSED, Case, Check, Result
from support.inputs import Inputs
from support.machine import host

from gpu_checks import networks, scoring
from latent_ood.detectors import METHODS

# The image, the kernel's size, its channels, the stride, and whether the padding is PyTorch's.
_CONVOLUTIONS = (
    ((8, 32, 32, 16), 3, 32, 2, False),
    ((8, 64, 64, 1), 3, 16, 1, False),
    ((8, 64, 64, 16), 3, 16, 1, False),
    ((8, 32, 32, 32), 1, 64, 2, False),
    ((4, 14, 14, 256), 3, 256, 1, True),
    ((2, 64, 64, 3), 7, 64, 2, True),
)


def _machine(small: bool) -> Result:
    facts = gpu.card(small) | host(small)
    return {"status": PASSED, "detail": ", ".join(f"{name} {value}" for name, value in facts.items())} | facts


def _demo(inputs: Inputs) -> Result:
    workdir = inputs.trained("demo", "demo", {})
    table = pd.read_csv(workdir / "results.csv").dropna(subset="seed")
    accuracy = table.query("dataset == 'test_noisy' and metric == 'mean_class_accuracy'").value.min()
    auroc = table.query("dataset == 'rayleigh' and metric == 'auroc' and method == 'knn' and k == 1").value.mean()
    devices = json.loads((workdir / "analysis.json").read_bytes())["environment"]["devices"]
    least_accuracy = 0.15 if inputs.small else 0.5  # chance is 0.1
    passed = accuracy > least_accuracy and auroc > 0.5 and devices.endswith("cpu") == inputs.small
    detail = f"on {devices}; the worst seed's accuracy is {accuracy:.2f}, and the mean kNN AUROC on noise {auroc:.2f}"
    return {"status": PASSED if passed else FAILED, "detail": detail}


def machine(small: bool) -> Check:
    return Check("machine", partial(_machine, small))


def lanes(inputs: Inputs) -> list[list[Check | Case]]:
    """The lanes of checks can share the card. The last lane is of timings, and needs it to itself."""
    small = inputs.small
    points = (1200, 32) if small else (40_000, 256)
    searches = [Check(f"kNN, spread {spread}", partial(scoring.knn, *points, spread)) for spread in (0.3, 4e-3, 1e-5)]
    searches.append(Check("kNN gradient", partial(scoring.knn_gradient, *points)))
    searches.append(Check("subspace angles", partial(scoring.subspace, *((200, 32) if small else (4000, 256)))))
    layers = [
        Check(f"convolution of {image}, {size}x{size} to {rest[0]}", partial(networks.convolution, image, size, *rest))
        for image, size, *rest in _CONVOLUTIONS[: 1 if small else None]
    ]
    layers.append(Check("BatchNorm", partial(networks.batch_norm, (4, 8, 8, 4) if small else (128, 32, 32, 16))))
    layers.append(Check("an epoch as one graph", partial(networks.epoch, *((8, 2) if small else (64, 16)))))
    whole = [
        Check("ResNet-20", partial(networks.resnet20, 2 if small else 16)),
        Check("ResNet-50", partial(networks.resnet50, 4 if small else 64, inputs.cache)),
        Check("DINOv2", partial(networks.transformer, inputs.cache)),
    ]
    detectors = [
        [
            Check(f"detector {text}, {count} x {width}", partial(scoring.detector, text, count, width))
            for text in (*METHODS, "mahalanobis:normalize", "mahalanobis:relative")
        ]
        for count, width in ([(200, 32)] if small else [(2000, 256), (100, 256)])  # also fewer rows than columns
    ]
    checks = [searches, layers, whole, *detectors]
    if small:  # a CPU has few cores
        checks = [[check for lane in checks for check in lane]]
    timings = [case._replace(name=f"timing {case.name}") for case in gpu.cases(inputs)]
    return [*checks, [Check("the demo", partial(_demo, inputs))], timings]
