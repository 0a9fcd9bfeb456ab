"""Your own loss, with outliers in each batch: outlier exposure (Hendrycks et al. 2019), on synthetic stripes.

latent-ood train --config=examples/own_loss.py --workdir=runs/own_loss --config.train.loss.weight=1
"""

import jax
import jax.numpy as jnp
import own_data
from jax import Array
from ml_collections import ConfigDict

from latent_ood.models.contract import Outputs


def outlier_exposure(outputs: Outputs, labels: Array, progress: Array, weight: float = 0.5) -> Array:
    """One value an image. Outliers have the label -1, and are pulled toward equal probabilities."""
    log_p = jax.nn.log_softmax(outputs.logits)
    return -jnp.where(labels >= 0, log_p[jnp.arange(len(labels)), labels], weight * log_p.mean(1))


def get_config() -> ConfigDict:
    config = own_data.get_config()
    config.train.loss = outlier_exposure
    config.data.outliers = own_data.stripes([20, 40, 80, 100, 150], 300, seed=4)
    return config
