"""The steps of `check_gpu.py`, and their sizes."""

import json
from collections.abc import Callable
from functools import partial

from benchmarks import gpu, harness
from benchmarks.harness import Case, Inputs
from gpu_checks import networks, scoring
from gpu_checks.schedule import Result, Step
from support import rehearsal
from support.worker import FAILED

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
    facts = {"device": gpu.card(small)} | harness.machine(small)
    return {"status": "passed", "detail": ", ".join(f"{name} {value}" for name, value in facts.items())} | facts


def _demo(inputs: Inputs) -> Result:
    import pandas as pd

    rehearsal.train("demo", workdir := inputs.cache / "demo", inputs.small)
    table = pd.read_csv(workdir / "results.csv").dropna(subset="seed")
    accuracy = table.query("dataset == 'test_noisy' and metric == 'mean_class_accuracy'").value.min()
    auroc = table.query("dataset == 'rayleigh' and metric == 'auroc' and method == 'knn' and k == 1").value.mean()
    devices = json.loads((workdir / "analysis.json").read_bytes())["environment"]["devices"]
    least_accuracy = 0.15 if inputs.small else 0.5  # chance is 0.1
    passed = accuracy > least_accuracy and auroc > 0.5 and devices == gpu.card(inputs.small)
    detail = f"on {devices}; the worst seed's accuracy is {accuracy:.2f}, and the mean kNN AUROC on noise {auroc:.2f}"
    return {"status": "passed" if passed else FAILED, "detail": detail}


def _timing(build: Callable[[Inputs], Case], inputs: Inputs, deadline: float) -> Result:
    [result] = harness.run([build(inputs)], 1 if inputs.small else 3, deadline)
    return result


def machine(small: bool) -> Step:
    return Step("machine", partial(_machine, small))


def exactness(inputs: Inputs) -> list[list[Step]]:
    """Lanes, which can share the card because nothing in them is timed."""
    small = inputs.small
    points = (1200, 32) if small else (40_000, 256)
    searches = [Step(f"kNN, spread {spread}", partial(scoring.knn, *points, spread)) for spread in (0.3, 4e-3, 1e-5)]
    searches.append(Step("kNN gradient", partial(scoring.knn_gradient, *points)))
    searches.append(Step("subspace angles", partial(scoring.subspace, *((200, 32) if small else (4000, 256)))))
    layers = [
        Step(f"convolution of {image}, {size}x{size} to {rest[0]}", partial(networks.convolution, image, size, *rest))
        for image, size, *rest in _CONVOLUTIONS[: 1 if small else None]
    ]
    layers.append(Step("BatchNorm", partial(networks.batch_norm, (4, 8, 8, 4) if small else (128, 32, 32, 16))))
    whole = [
        Step("ResNet-20", partial(networks.resnet20, 2 if small else 16)),
        Step("ResNet-50", partial(networks.resnet50, 4 if small else 64)),
    ]
    detectors = [
        [
            Step(f"detector {text}, {count} x {width}", partial(scoring.detector, text, count, width))
            for text in (*METHODS, "mahalanobis:normalize", "mahalanobis:relative")
        ]
        for count, width in ([(200, 32)] if small else [(2000, 256), (100, 256)])  # also fewer rows than columns
    ]
    demo = [Step("the demo", partial(_demo, inputs))]
    lanes = [searches, layers, whole, *detectors]
    return [[step for lane in lanes for step in lane], demo] if small else [*lanes, demo]  # a CPU has few cores


def timings(inputs: Inputs) -> list[Step]:
    """One lane, since each needs the card to itself."""
    rows = gpu.rows(inputs.small).items()
    return [Step(f"timing {name}", partial(_timing, build, inputs), 0.6, paces_itself=True) for name, build in rows]
