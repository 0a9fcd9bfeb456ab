"""Last layers: from a latent to logits. Any of them fits any backbone."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from latent_ood.models.layers import he_normal


class CosineHead(nn.Module):
    """Equation 1 of Saha et al.: |cos| against fixed orthonormal directions, with no bias or temperature."""

    num_classes: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        shape = (features.shape[-1], self.num_classes)
        # Outside `params`, where no optimizer or weight decay can reach them.
        directions = self.variable(
            "constants", "directions", lambda: nn.initializers.orthogonal()(self.make_rng("params"), shape)
        )
        unit = features * lax.rsqrt(jnp.square(features).sum(-1, keepdims=True) + 1e-12)
        return jnp.abs(jnp.matmul(unit, directions.value, precision=lax.Precision.HIGHEST))


def keeps_last_relu(head: str) -> bool:
    """A latent that cannot be negative cannot line up with a cosine head's signed directions."""
    return head != "cosine"


def apply_head(head: str, num_classes: int, features: Array) -> Array:
    """Call inside a backbone's `__call__`. Softmax of the result is the class probabilities, for every head."""
    if head == "cosine":
        return CosineHead(num_classes, name="head")(features)
    outputs = nn.Dense(num_classes, kernel_init=he_normal, name="head")(features)
    # An evidential network's logits are log α, with α = evidence + 1.
    return jnp.log1p(nn.softplus(outputs)) if head == "evidential" else outputs
