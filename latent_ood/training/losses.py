"""Losses, one value an example. Each takes a network's outputs, labels and the share of training that is done."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.scipy.special import digamma, gammaln

from latent_ood.models.contract import Outputs

OUTLIER = -1  # the label of an image from no known class

_DPN_PEAK = 100.0
_MAX_LOG_CONCENTRATION = 15.0  # far past the target; beyond it the gamma terms cancel to noise in float32


def cross_entropy(outputs: Outputs, labels: Array, progress: Array, smoothing: float = 0.0) -> Array:
    targets = optax.smooth_labels(jax.nn.one_hot(labels, outputs.logits.shape[-1]), smoothing)
    return optax.softmax_cross_entropy(outputs.logits, targets)


def dirichlet_kl(a: Array, b: Array) -> Array:
    """KL(Dir(a) ‖ Dir(b)), over the last axis."""
    log_normalizers = gammaln(a.sum(-1)) - gammaln(a).sum(-1) - gammaln(b.sum(-1)) + gammaln(b).sum(-1)
    return log_normalizers + ((a - b) * (digamma(a) - digamma(a.sum(-1, keepdims=True)))).sum(-1)


def evidential(outputs: Outputs, labels: Array, progress: Array) -> Array:
    """Sensoy et al.: expected cross-entropy, plus a rising penalty on evidence for the wrong classes."""
    alpha, targets = jnp.exp(outputs.logits), jax.nn.one_hot(labels, outputs.logits.shape[-1])
    expected = (targets * (digamma(alpha.sum(-1, keepdims=True)) - digamma(alpha))).sum(-1)
    return expected + progress * dirichlet_kl(targets + (1 - targets) * alpha, jnp.ones_like(alpha))


def forward_dpn(outputs: Outputs, labels: Array, progress: Array) -> Array:
    """Malinin and Gales: the target Dirichlet is sharp at the true class, and flat for an `OUTLIER`."""
    logits = outputs.logits
    target = 1 + (_DPN_PEAK - 1) * jax.nn.one_hot(labels, logits.shape[-1])
    # The gradient passes the clip, so that a logit beyond it is still pulled back.
    bounded = logits + jax.lax.stop_gradient(jnp.clip(logits, -_MAX_LOG_CONCENTRATION, _MAX_LOG_CONCENTRATION) - logits)
    return dirichlet_kl(target, jnp.exp(bounded))
