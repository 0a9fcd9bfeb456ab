"""Any Optax optimizer and schedule. It trains on the demo's synthetic chips.

latent-ood train --config=examples/own_optimizer.py --workdir=runs/own_optimizer
"""

from functools import partial

import optax
from ml_collections import ConfigDict

from latent_ood.settings import load_config


def linear_decay(learning_rate: float, steps: int) -> optax.Schedule:
    return optax.linear_schedule(learning_rate, 0.0, steps)


def get_config() -> ConfigDict:
    config = load_config("demo")
    config.train.optimizer = partial(optax.adamw, weight_decay=0.05)
    config.train.schedule = linear_decay
    return config
