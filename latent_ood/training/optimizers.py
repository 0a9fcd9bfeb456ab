"""Optimizers and their schedules: ours by name, or any of Optax's."""

import inspect
from typing import Any

import optax

from latent_ood.errors import InputError

_OPTIMIZERS = {
    "adam": lambda rate: optax.adam(rate, eps=1e-7),  # Keras' epsilon
    "sgd": lambda rate: optax.sgd(rate, momentum=0.9, nesterov=True),
}


def build_optimizer(
    steps: int,
    learning_rate: float,
    optimizer: Any = "adam",
    schedule: Any = "constant",
    warmup: float = 0.05,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """`optimizer` is a name, a function of the learning rate, or ready made. The decay is added to the gradient."""
    if isinstance(optimizer, str) or callable(optimizer):
        make = _OPTIMIZERS[optimizer] if isinstance(optimizer, str) else optimizer
        optimizer = make(_rate(schedule, learning_rate, warmup, steps))
    return optax.chain(optax.add_decayed_weights(weight_decay), optimizer) if weight_decay else optimizer


def _rate(schedule: Any, peak: float, warmup: float, steps: int) -> optax.ScalarOrSchedule:
    if schedule == "constant":
        return peak
    if schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(peak / 20 if warmup else peak, peak, int(warmup * steps), steps)
    parameters = inspect.signature(schedule).parameters
    if {"learning_rate", "steps"} <= parameters.keys():
        return schedule(learning_rate=peak, steps=steps)
    if sum(each.default is each.empty for each in parameters.values()) != 1:
        raise InputError("train.schedule must be a schedule, or make one from arguments named learning_rate and steps")
    return schedule
