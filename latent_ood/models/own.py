"""A user's own linen module, held to the contract of ours."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.errors import InvalidRngError, ModifyScopeVariableError
from jax import Array

from latent_ood.embedding import Embedding
from latent_ood.errors import InputError
from latent_ood.models.contract import Outputs
from latent_ood.models.heads import apply_head
from latent_ood.plugins import blamed, name_of

_WHEN_TRAINING = ("train", "training", "is_train", "is_training")
_WHEN_TESTING = ("deterministic", "use_running_average")


@dataclasses.dataclass(frozen=True, eq=False)
class _Held:
    """Hashed by identity, as `jit` needs: a module with a list among its fields has no hash."""

    module: nn.Module
    code: Any  # as the user gave it


class _StudyHead(nn.Module):
    head: str
    num_classes: int

    @nn.compact
    def __call__(self, features: Array) -> Array:
        return apply_head(self.head, self.num_classes, features)


class OwnNetwork(nn.Module):
    """Its variables are the module's own. Any `head` but "linear" takes the place of the module's logits."""

    held: _Held
    num_classes: int
    head: str

    @classmethod
    def of(cls, code: Any, num_classes: int, head: str, dtype: str = "float32") -> "OwnNetwork":
        """`code` is a module, or a class or function that makes one from `num_classes`."""
        module = code
        if not isinstance(code, nn.Module) and callable(code):
            counts = {"num_classes": num_classes} if "num_classes" in inspect.signature(code).parameters else {}
            with blamed("model.module, which is given only `num_classes`,"):
                module = code(**counts)
        if not isinstance(module, nn.Module):
            raise InputError(f"model.module must be a flax.linen module, or make one, and is {type(module).__name__}")
        if dtype != "float32" and not hasattr(module, "dtype"):
            raise InputError(f"train.dtype={dtype} needs a field `dtype` in {name_of(code)}")
        return cls(_Held(module if dtype == "float32" else module.clone(dtype=dtype), code), num_classes, head)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Outputs:
        # Flax has no one name for the mode, and takes it as an argument or as a field.
        mode = dict.fromkeys(_WHEN_TRAINING, train) | dict.fromkeys(_WHEN_TESTING, not train)
        given = self.held.module
        arguments = {name: mode[name] for name in inspect.signature(given.__call__).parameters if name in mode}
        fields = {x.name: mode[x.name] for x in dataclasses.fields(given) if x.name in mode.keys() - arguments.keys()}
        module = given.clone(parent=self, name="own", _deep_clone=True, **fields)
        nn.share_scope(self, module)
        with blamed("model.module"):
            try:
                outputs = self._checked(module(images.astype(jnp.float32), **arguments), len(images))
            except (InvalidRngError, ModifyScopeVariableError) as error:
                raise InputError(
                    f"{name_of(self.held.code)} draws random numbers or changes its state when it is not training; "
                    f"it must take its mode as one of {', '.join(mode)}"
                ) from error
        if self.head == "linear":
            return outputs
        return outputs._replace(logits=_StudyHead(self.head, self.num_classes, name="study")(outputs.features))

    def _checked(self, found: Any, count: int) -> Outputs:
        parts = (found.features, found.logits, found.layers) if isinstance(found, Embedding) else found
        fields: Any = (*parts, {})[:3] if isinstance(parts, tuple) and len(parts) in (2, 3) else [None] * 3
        features, logits, layers = fields
        if (
            not isinstance(layers, dict)
            or layers.keys() & {"features", "logits"}
            or any(jnp.ndim(x) != 2 or len(x) != count for x in (features, logits, *layers.values()))
            or logits.shape[1] != self.num_classes
        ):
            raise InputError(
                f"{name_of(self.held.code)} must return (features, logits) or (features, logits, {{name: layer}}), "
                f"with a row an image and {self.num_classes} logits, not {jax.tree.map(jnp.shape, parts)} for {count}"
            )
        return jax.tree.map(lambda x: x.astype(jnp.float32), Outputs(features, logits, layers))
