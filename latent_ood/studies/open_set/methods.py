"""The compared methods: which network each trains, and which detector scores it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax import Array

from latent_ood.training import losses


class Method(NamedTuple):
    network: str
    detector: str


METHODS = {
    "subspace": Method("subspace", "subspace"),
    "softmax": Method("softmax", "msp"),
    "enn": Method("enn", "msp"),
    "dpn": Method("dpn", "msp"),
    "best": Method("subspace", "layered_knn"),
}

LOSSES: dict[str, Callable[[Array, Array, Array], Array]] = {
    "subspace": losses.cross_entropy,
    "softmax": losses.cross_entropy,
    "enn": losses.evidential,
    "dpn": losses.forward_dpn,
}


def networks(methods: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(METHODS[name].network for name in methods))
