"""A linear last layer, from whatever holds its weights."""

from collections.abc import Mapping

import numpy as np

from latent_ood.embedding import Embedding, Head
from latent_ood.errors import InputError
from latent_ood.io.arrays import as_array, as_rows
from latent_ood.io.logits import LOGITS, with_both_classes


def as_head(head: object, record: Embedding, form: str) -> Head:
    """From (weights, bias), with weights as Flax lays them out or as PyTorch does. The bias may be None.

    It is a copy, so that training the layer further does not change a detector. `form` is that of the logits as given.
    """
    if isinstance(head, Mapping):
        head = next((head[key] for key in ("kernel", "weight", "weights") if key in head), None), head.get("bias")
    elif hasattr(head, "weight") and hasattr(head, "bias"):
        head = head.weight, head.bias
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise InputError("head must be the last layer's (weights, bias)")
    weights = as_rows(head[0], "the head's weights")
    width = record.need("features").shape[1]
    if width not in weights.shape:
        raise InputError(f"the head's weights are {list(weights.shape)}, but the features are {width} wide")
    weights, is_square = weights if len(weights) == width else weights.T, weights.shape == (width, width) and width > 1
    bias = np.zeros(weights.shape[1], weights.dtype) if head[1] is None else as_array(head[1], "bias")
    [bias] = as_rows(bias.reshape(1, -1), "the head's bias")
    if weights.shape[1] == len(bias) == 1:
        weights, bias = with_both_classes(weights), with_both_classes(bias)
    for name, count in (("bias", len(bias)), ("logits", len(bias if record.logits is None else record.logits.T))):
        if count != weights.shape[1]:
            raise InputError(f"the head's weights have {weights.shape[1]} classes, and the {name} {count}")
    layouts = [Head(np.array(layout), np.array(bias)) for layout in ([weights, weights.T] if is_square else [weights])]
    if isinstance(head, Head):  # our own, whose layout is known
        return layouts[0]
    if record.logits is None:
        if not np.array_equal(layouts[0].weights, layouts[-1].weights):
            raise InputError("the head's weights are square, so their layout is unknown: give logits too")
        return layouts[0]
    features, logits = np.asarray(record.features[:64]), np.asarray(record.logits[:64])
    outputs = [layout(features) for layout in layouts]
    if form != LOGITS:  # only the probabilities can agree
        logits, outputs = np.exp(logits), [np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True)) for x in outputs]
    gaps = [np.abs(own - logits).mean() for own in outputs]
    if min(gaps) > 0.05 * logits.std() + 1e-3 * np.abs(logits).mean():
        raise InputError(f"the head misses the logits by {min(gaps):.3g} on average; check its bias, or give only one")
    return layouts[np.argmin(gaps)]
