"""The compared methods: which network each trains, and which detector scores it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from ml_collections import ConfigDict

from latent_ood.detectors import parse_method
from latent_ood.errors import InputError
from latent_ood.training import losses


class Method(NamedTuple):
    network: str
    detector: str
    options: dict[str, Any]


_NAMED = {
    "subspace": "subspace@subspace",
    "softmax": "msp@softmax",
    "enn": "msp@enn",
    "dpn": "msp@dpn",
    "best": "layered_knn@subspace",
}

LOSSES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "subspace": losses.cross_entropy,
    "softmax": losses.cross_entropy,
    "enn": losses.evidential,
    "dpn": losses.forward_dpn,
}


def methods_of(config: ConfigDict) -> dict[str, Method]:
    """Each is one of the study's own, or any detector as `DETECTOR[:OPTION=VALUE][@NETWORK]`."""
    methods = {}
    for name in config.methods:
        detector, _, network = _NAMED.get(name, name).partition("@")
        if network not in ("", *LOSSES):
            raise InputError(f"methods: {name} names no network; choose from {', '.join(LOSSES)}")
        try:
            methods[name] = Method(network or "softmax", *parse_method(detector))
        except InputError as error:
            raise InputError(f"methods takes {', '.join(_NAMED)} or a detector: {error}") from error
        if name == "best":
            layers = dict(zip(config.analysis.layers, config.analysis.weights, strict=True))
            if config.model.weights == "none":  # nothing is frozen, so the stage before the last stands in
                stand_in = {"frozen_stage3": "stage2" if config.model.backbone == "resnet20" else "stage3"}
                layers = {stand_in.get(layer, layer): weight for layer, weight in layers.items()}
            methods[name].options.update(layers=layers, k=config.analysis.k)
    return methods


def networks(config: ConfigDict) -> list[str]:
    return list(dict.fromkeys(method.network for method in methods_of(config).values()))
