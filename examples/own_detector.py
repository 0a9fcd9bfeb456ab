"""Your own detector, beside all of ours, on synthetic stripes. `lo.fit_detector(NearestMean(), ...)` takes it too.

latent-ood train --config=examples/own_detector.py --workdir=runs/own_detector
"""

import jax.numpy as jnp
import numpy as np
import own_data
from jax import Array
from ml_collections import ConfigDict

from latent_ood import Embedding


class NearestMean:
    """The distance to the nearest class mean."""

    def fit(self, reference: Embedding) -> Array:
        return jnp.stack([reference.features[reference.labels == x].mean(0) for x in np.unique(reference.labels)])

    def score(self, means: Array, inputs: Embedding) -> Array:
        return jnp.linalg.norm(inputs.features[:, None] - means, axis=-1).min(1)


def get_config() -> ConfigDict:
    config = own_data.get_config()
    config.analysis.detectors = ("all", NearestMean())
    return config
