"""From images to an `Embedding`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import traverse_util

from latent_ood import plugins
from latent_ood.data.sar import ChipPreprocessing
from latent_ood.devices import is_jax, is_traced, placed_like
from latent_ood.embedding import PERTURBED, Embedding, Head, PackedModel, combine
from latent_ood.errors import InputError
from latent_ood.io.batches import Batch, Piece, as_batch, read_piece
from latent_ood.io.images import PhotoPreprocessing, described, image_digests, turned
from latent_ood.kernels.arrays import Array, namespace
from latent_ood.kernels.sharding import over_devices
from latent_ood.models.catalogue import description_of, network_from
from latent_ood.models.contract import Outputs, Variables
from latent_ood.models.inference import Runner, round_size
from latent_ood.models.own import OwnNetwork
from latent_ood.models.perturbed import Perturbed
from latent_ood.models.pretrained import Pretrained

PathLike = str | os.PathLike[str]
Preprocessing = ChipPreprocessing | PhotoPreprocessing


class View(NamedTuple):
    """One turn of some images, ready for the trained part of a network."""

    inputs: Array
    frozen_layers: dict[str, Array]


def frozen_view(pretrained: Pretrained | None, frozen_blocks: int, images: Array, view: int) -> View:
    """The part of the work that no seed or method changes."""
    images = turned(images, view)
    if pretrained is None:
        return View(images, {})
    at_cut, layers = pretrained.frozen_stages(frozen_blocks)(images)
    return View(images if at_cut is None else at_cut, layers)


def _growing_spans(count: int, least: int) -> list[range]:
    """The rows of each piece. Nothing is computed while the first is decoded, so it is short."""
    spans = [range(min(least, count))]
    while (start := spans[-1].stop) < count:
        spans.append(range(start, min(start + min(2 * len(spans[-1]), 8 * least), count)))
    return spans


def _for_numpy(tree: Any) -> Any:
    """It can neither store nor multiply bfloat16."""
    return jax.tree.map(lambda x: np.asarray(x, np.float32) if x.dtype == jnp.bfloat16 else x, tree)


def _agree(found: Array, expected: Array, share: float) -> bool:
    margin = share * np.abs(np.nan_to_num(expected)).max()
    return found.shape == expected.shape and np.allclose(found, expected, 0, margin, equal_nan=True)


def stored_preprocessing(stored: dict[str, Any]) -> Preprocessing:
    return ChipPreprocessing(**stored) if "rendering" in stored else PhotoPreprocessing(**stored)


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A network with its weights and preprocessing. `load_model` makes one.

    Attributes:
        classes: the classes' names, in the order of the logits. It is empty if the network has no head.
        preprocessing: how a file becomes the network's input, such as its `size`.
        views: how many of an image's turns and flips `embed` averages by default.

    Example:
        >>> model = lo.load_model("runs/demo")
        >>> len(model.classes), model.views
        (10, 1)
    """

    network: nn.Module = field(repr=False)
    variables: Variables = field(repr=False)
    classes: tuple[str, ...] = field(repr=False)
    preprocessing: Preprocessing
    views: int = 1
    pretrained: Pretrained | None = None  # what a fine-tuned network started from
    published: bool = False  # nothing in it was fine-tuned, so its own stages are the frozen ones
    trained_on: np.ndarray | None = field(default=None, repr=False)  # digests of its training images, if known
    legacy_reading: bool = False  # an early detector's files are read as its reference was: see `read_picture`
    perturbed: bool = False  # its records also hold the features of perturbed images, for AdaSCALE

    @cached_property
    def head(self) -> Head | None:
        """The last layer as ([width, classes] weights, [classes] bias), or None if it is not linear.

        In your own module, it is whichever dense layer makes the logits of the features.

        Example:
            >>> weights, bias = lo.load_model("runs/demo").head
            >>> bias.shape
            (10,)
        """
        params = self.variables["params"]
        if getattr(self.network, "head", None) != "linear" or not self.classes:
            return None
        if not isinstance(self.network, OwnNetwork):
            return Head(params["head"]["kernel"], params["head"]["bias"])
        if any(map(is_traced, jax.tree.leaves(params))):
            return None
        (features, logits, _), leaves = self._probed, traverse_util.flatten_dict(_for_numpy(params))
        for path, weights in leaves.items():
            if np.shape(weights) == (features.shape[1], logits.shape[1]):
                head = Head(weights, leaves.get((*path[:-1], "bias"), np.zeros(logits.shape[1], np.float32)))
                if _agree(head(features), logits, 1e-3):
                    return head
        return None

    def embed(
        self,
        images: Any,
        views: int | None = None,
        *,
        value_range: Sequence[float] | None = None,
        perturbed: bool | None = None,
    ) -> Embedding:
        """Runs the network on images, with the preprocessing of its training files.

        An array of images may be traced. The record then has only features, logits and layers, which are NaN for an
        image that holds NaN or infinity.

        Args:
            images: a folder, a zip or "tfds:NAME"; an array or a tensor, as [n, height, width] or with channels last or
                first; or any number of files, open files, arrays and images of Pillow or tifffile.
            views: how many of an image's 4 rotations and their 4 mirror images to average. The default is the model's.
            value_range: the black and white of float, signed and 32-bit arrays, such as (0, 1). With (-1, 1) they are
                the network's own input. That is the default for floats, unless they lie wholly in [0, 1].
            perturbed: adds the layer "perturbed", which `adascale` needs. It takes a gradient through the network.

        Returns:
            An `Embedding` with [n, width] features, named layers, and [n, classes] logits if the network has a head.
            For files it also has ids, and class folders as labels.

        Raises:
            InputError: if an image cannot be read, floats in [0, 1] come with no `value_range`, or `perturbed` is asked
                of a network with no head.

        Example:
            >>> images = np.random.default_rng(0).random((2, 32, 32))
            >>> record = lo.load_model("runs/demo").embed(images, value_range=(0, 1))
            >>> record.logits.shape, sorted(record.layers)
            ((2, 10), ['stage1', 'stage2', 'stage3'])
        """
        model = self.with_options(views, perturbed)
        if is_traced(images):
            return over_devices(lambda own, _: model._traced(own, value_range), images, None)
        record = combine(list(model.stream(images, value_range=value_range)), np.concatenate)
        return jax.tree.map(lambda x: placed_like(x, images), record) if is_jax(images) else record

    def stream(
        self,
        images: Any,
        views: int | None = None,
        *,
        value_range: Sequence[float] | None = None,
        perturbed: bool | None = None,
    ) -> Iterator[Embedding]:
        """`embed` in pieces, for more images than memory holds.

        Args:
            images: as for `embed`.
            views: as for `embed`.
            value_range: as for `embed`.
            perturbed: as for `embed`.

        Returns:
            An iterator of `Embedding` records, which hold the images' rows in order.

        Raises:
            InputError: as `embed` does. An unreadable image raises it when its piece is reached.

        Example:
            >>> pieces = lo.load_model("runs/demo").stream(np.zeros((2, 32, 32), np.uint8))
            >>> sum(len(piece) for piece in pieces)
            2
        """
        return (part for part, _ in self.with_options(views, perturbed).pieces(as_batch(images, value_range)))

    def pieces(self, batch: Batch, skip_unreadable: bool = False) -> Iterator[tuple[Embedding, Piece]]:
        """Each record with the piece that it is of. The next piece is decoded while one is computed."""
        spans = _growing_spans(len(batch.items), round_size(self.preprocessing.size**2))
        read = partial(read_piece, batch, prepare=self.preprocessing, legacy=self.legacy_reading)
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(read, spans[0])
            for following in [*spans[1:], range(0)]:
                piece = coming.result()
                if piece.errors and not skip_unreadable:
                    raise InputError(piece.errors[min(piece.errors)])
                coming = reader.submit(read, following)
                part = self._outputs(piece.inputs)
                part.model = self.packed
                if self.trained_on is not None:
                    part.seen = np.isin(image_digests(piece.inputs), self.trained_on)
                part.ids, part.labels = (
                    names and np.array([names[row] for row in piece.rows], str) for names in (batch.ids, batch.labels)
                )
                yield part, piece

    @cached_property
    def run(self) -> Runner:
        """From the trained part's inputs to its `Outputs`."""
        return Runner(self.network, self.variables)

    def finish(self, views: Iterable[View]) -> Embedding:
        """Runs the trained part on each view, and averages."""
        return self.averaged([(x.frozen_layers, self.run(x.inputs)) for x in views])

    def averaged(self, views: Iterable[tuple[dict[str, Array], Outputs]]) -> Embedding:
        """Of each view's frozen layers, and the trained part's outputs."""
        parts = []
        for frozen, (features, logits, layers) in views:
            frozen = {f"frozen_{name}": x for name, x in layers.items()} if self.published else frozen
            parts.append(Embedding(features, logits, frozen | layers, head=self.head, classes=self.classes or None))
        return combine(parts, lambda arrays: namespace(*arrays).stack(arrays).mean(0))

    @cached_property
    def packed(self) -> PackedModel:
        description = description_of(self.network)
        arrays: dict[str, Array] = {} if self.trained_on is None else {"trained_on": self.trained_on}
        if isinstance(self.network, OwnNetwork):
            description["network"]["held"], arrays["probed"] = plugins.described(self.network.held.code), self.probed
        description |= {
            "classes": self.classes,
            "preprocessing": described(self.preprocessing),
            "legacy_reading": self.legacy_reading,
            "views": self.views,
            "published": self.published,
            "perturbed": self.perturbed,
        }
        tree = {"variables": self.variables, "pretrained": self.pretrained.variables if self.pretrained else {}}
        for path, array in traverse_util.flatten_dict(_for_numpy(tree)).items():
            arrays["/".join(quote(name, safe="") for name in path)] = array  # some of Flax's names hold a slash
        return PackedModel(description, arrays)

    @classmethod
    def unpacked(cls, packed: PackedModel, module: Any = None) -> "TrainedModel":
        """`module` is the user's own, if the model was made from one."""
        stored = packed.description
        tree = traverse_util.unflatten_dict({tuple(map(unquote, x.split("/"))): y for x, y in packed.arrays.items()})
        settings = dict(stored["network"])
        if held := settings.pop("held", None):
            network: Any = OwnNetwork.of(plugins.restored(plugins.absent(dict(held)), module), **settings)
        else:
            network = network_from(stored)
        pretrained = None
        if "pretrained" in tree:
            pretrained = Pretrained(network.clone(head="linear", frozen_blocks=0), tree["pretrained"])
        model = cls(
            network,
            tree["variables"],
            tuple(stored["classes"]),
            stored_preprocessing(stored["preprocessing"]),
            stored["views"],
            pretrained,
            stored["published"],
            tree.get("trained_on"),
            stored.get("legacy_reading", True),
            stored.get("perturbed", False),
        )
        return model.checked(tree.get("probed"))

    def checked(self, probed: np.ndarray | None) -> "TrainedModel":
        """Refuses a user's module that no longer gives what it gave. The margin is for another device's bfloat16."""
        if probed is not None and not _agree(self.probed, probed, 0.02):
            raise InputError(
                f"{plugins.name_of(self.network.held.code)} has changed since it was trained, and gives other outputs; "
                "give it as the config had it, with all its arguments"
            )
        return self

    @property
    def probed(self) -> np.ndarray:
        return np.concatenate(self._probed[:2], 1)

    @cached_property
    def _probed(self) -> Outputs:
        """For one fixed image of noise."""
        shape = 1, self.preprocessing.size, self.preprocessing.size, self.preprocessing.channels
        return self.run(np.random.RandomState(0).uniform(-1, 1, shape).astype("f4"))

    def with_options(self, views: int | None = None, perturbed: bool | None = None) -> "TrainedModel":
        """None leaves an option as it is."""
        options: dict[str, Any] = {"views": views, "perturbed": perturbed}
        given = {name: value for name, value in options.items() if value is not None}
        model = replace(self, **given) if given else self
        vars(model)["run"] = self.run  # no option changes the weights
        if model.views not in range(1, 9):
            raise InputError(f"views must be from 1 to 8, not {model.views!r}")
        if model.perturbed and not model.classes:
            raise InputError(
                "adascale's perturbed features need the gradient of a logit, and this network has no head; "
                "choose a classifier, such as microsoft/resnet-50"
            )
        return model

    @cached_property
    def perturbing(self) -> "TrainedModel":
        """The model whose features are this one's of perturbed images. Its frozen blocks are joined to the rest."""
        network, variables = self.network, self.variables
        if self.pretrained is not None:
            network = network.clone(frozen_blocks=0)
            variables = {kind: self.pretrained.variables.get(kind, {}) | own for kind, own in variables.items()}
        return TrainedModel(Perturbed(network), variables, self.classes, self.preprocessing, self.views)

    def _traced(self, images: Array, value_range: Sequence[float] | None) -> Embedding:
        inputs = read_piece(as_batch(images, value_range), range(len(images)), self.preprocessing).inputs
        is_finite = jnp.isfinite(inputs).all((1, 2, 3))[:, None]
        record = self._outputs(jnp.where(is_finite[..., None, None], inputs, 0))
        outputs = Embedding(record.features, record.logits, record.layers)
        return jax.tree.map(lambda x: jnp.where(is_finite, x, jnp.nan), outputs)

    def _outputs(self, inputs: Array) -> Embedding:
        cut = getattr(self.network, "frozen_blocks", 0)
        record = self.finish(frozen_view(self.pretrained, cut, inputs, view) for view in range(self.views))
        if self.perturbed:
            record.layers[PERTURBED] = self.perturbing._outputs(inputs).features
        return record
