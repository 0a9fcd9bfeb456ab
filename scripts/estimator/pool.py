"""The classifiers that the estimator is fitted on, each with its outputs at home and under shifts.

None of them sees what `set_aside.py` lists, nor MSTAR at 15°.
"""

import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from support.inputs import Arrays, Inputs

from estimator.changes import shifted_images, shifted_tables
from estimator.classifiers import Trainer, from_sklearn, resnets
from latent_ood import load_model
from latent_ood.data import mstar
from latent_ood.io.decoding import read_image
from latent_ood.io.images import PhotoPreprocessing, read_all, resize, stack_images
from latent_ood.io.listing import list_images

BACKBONE = "timm/resnet18.a1_in1k"
HOME = "none"  # the name of the domain that a classifier was trained on
FOLDERS = ("mstar10/train", "ucmerced", "coil100*", "cifar10/train", "cifar100/test", "office/amazon", "office/dslr")
FOLDS = 3
_FOLD_OF = {"mstar10": 0, "office/amazon": 0, "digits": 1, "cifar10/train": 1, "coil100*": 1}
_FOLD_OF |= {"ucmerced": 2, "cifar100/test": 2}


class Domain(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    ids: np.ndarray  # a shifted copy of a row has its id


class Outputs(NamedTuple):
    logits: np.ndarray  # [seeds, n, classes]
    features: np.ndarray  # the first seed's
    labels: np.ndarray
    ids: np.ndarray

    def take(self, rows: np.ndarray) -> "Outputs":
        return Outputs(self.logits[:, rows], self.features[rows], self.labels[rows], self.ids[rows])


class Classifier(NamedTuple):
    family: str
    domains: dict[str, Outputs]  # of rows that it did not train on, by "KIND_NUMBER" of shift, and at `HOME`


class Group(NamedTuple):
    """Classifiers that share their data, and so lie in one fold."""

    name: str
    fold: int
    episodes: int  # of each classifier
    classifiers: Callable[[Inputs], Iterator[Classifier]]


def _stem(dataset: str) -> str:
    return dataset.split("/")[0].strip("*")


def seeded(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def shuffled(inputs: np.ndarray, names: np.ndarray, first_id: int = 0) -> Domain:
    order = np.random.default_rng(0).permutation(len(inputs))
    return Domain(inputs[order], np.unique(names, return_inverse=True)[1][order], first_id + np.arange(len(order)))


def photographs(folder: Path, size: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `most` images, and their paths below the folder."""
    listing, prepare = list_images(folder), PhotoPreprocessing(size)
    rows = np.random.default_rng(0).permutation(len(listing.ids))[:most]
    images = read_all(lambda file: prepare(read_image(file, 3), file), [listing.files[row] for row in rows])
    return images, np.array(listing.ids)[rows]


def folders(paths: np.ndarray) -> np.ndarray:
    return np.array([Path(path).parent.name for path in paths])


def _images(data: Path, name: str, size: int, most: int) -> dict[str, Domain]:
    """A dataset at `HOME`, and its natural shifts."""
    if name == "mstar10":
        chips = mstar.load_image_folders(data / "mstar10/train", size)
        return {HOME: shuffled(chips.images, chips.names)}
    if name == "digits":
        digits = load_digits()
        return {HOME: shuffled(stack_images(resize(image / 8 - 1, size) for image in digits.images), digits.target)}
    images, paths = photographs(min(data.glob(name)), size, most)
    if name.startswith("coil"):
        objects, angles = np.array([Path(path).stem.split("__") for path in paths]).T
        sides = angles.astype(int) % 360 // 45  # the first three are home
        views = {HOME: sides < 3, "viewpoint_0": np.isin(sides, (3, 7)), "viewpoint_1": np.isin(sides, (4, 5, 6))}
        labels = np.unique(objects, return_inverse=True)[1]
        return {view: shuffled(images[at], labels[at], len(paths) * n) for n, (view, at) in enumerate(views.items())}
    domains = {HOME: shuffled(images, folders(paths))}
    if name == "office/amazon":
        images, others = photographs(data / "office/dslr", size, most)
        domains["camera_0"] = shuffled(images, folders(others), len(paths))
    return domains


def _shifted(inputs: Inputs, name: str, size: int, most: int, copies: int, rows: int) -> dict[str, Domain]:
    """The first `rows` at home are also there in `copies` under synthetic shifts."""
    domains = _images(inputs.data, name, *((16, 300) if inputs.small else (size, most)))
    images, labels, ids = (x[:rows] for x in domains[HOME])
    shifted = shifted_images(images, min(copies, 2) if inputs.small else copies, seeded(f"{name}{size}"))
    return domains | {kind: Domain(copy, labels, ids) for kind, copy in shifted.items()}


def flat(domains: dict[str, NamedTuple]) -> Arrays:
    return {f"{name}/{field}": x for name, domain in domains.items() for field, x in domain._asdict().items()}


def nested(arrays: Arrays, record: type) -> dict:
    names = dict.fromkeys(key.partition("/")[0] for key in arrays)
    return {name: record(*(arrays[f"{name}/{field}"] for field in record._fields)) for name in names}


def trained(trainer: Trainer, domains: dict[str, Domain], share: float = 0.45) -> dict[str, Outputs]:
    """Trains on the last `share` of the rows at home, and gives the outputs for all other rows of their classes."""
    inputs, labels, ids = (x[-int(share * len(x)) :] for x in domains[HOME])
    classes, outputs = np.unique(labels), {}
    seeds = trainer(inputs, np.searchsorted(classes, labels))
    for name, domain in domains.items():
        rows = np.isin(domain.labels, classes) & ~np.isin(domain.ids, ids)
        features, logits = zip(*(embed(domain.inputs[rows]) for embed in seeds), strict=True)
        own = np.searchsorted(classes, domain.labels[rows])
        outputs[name] = Outputs(np.stack(logits), features[0], own, domain.ids[rows])
    return outputs


def _perceptron(*hidden: int) -> Trainer:
    return partial(from_sklearn, MLPClassifier(hidden, batch_size=64, max_iter=15, learning_rate_init=3e-3))


def logistic(strength: float) -> Trainer:
    return partial(from_sklearn, LogisticRegression(C=strength, max_iter=60))


# The dataset, the images' size, how many at most, and the classifiers that are trained on their pixels.
_FROM_PIXELS = (
    ("mstar10", 32, 2746, [resnets, partial(resnets, plain=True), partial(resnets, noise=0.4), _perceptron(64, 32)]),
    ("digits", 16, 1797, [partial(resnets, plain=True), _perceptron(128, 64), _perceptron(32)]),
    ("cifar10/train", 24, 9000, [partial(resnets, seen=24_000)]),
    ("ucmerced", 24, 2100, [resnets]),
    ("coil100*", 16, 7200, [partial(resnets, seen=8000), _perceptron(64)]),
)
# The dataset, the size, how many at most, its shifted copies and their rows, and the number of heads on `BACKBONE`.
_FROM_BACKBONE = (
    ("office/amazon", 96, 958, 12, 520, 12),
    ("ucmerced", 64, 2100, 10, 800, 12),
    ("cifar10/train", 64, 2000, 10, 800, 12),
    ("coil100*", 64, 1224, 4, 300, 6),
    ("cifar100/test", 64, 6000, 0, 0, 30),
)
# Classes of CIFAR-100 that are of one kind. A classifier of the kinds is trained on some, and meets the others.
_KINDS = (
    "aquarium_fish flatfish ray shark trout",
    "orchid poppy rose sunflower tulip",
    "bottle bowl can cup plate",
    "apple mushroom orange pear sweet_pepper",
    "bed chair couch table wardrobe",
    "bee beetle butterfly caterpillar cockroach",
    "bear leopard lion tiger wolf",
    "cloud forest mountain plain sea",
    "baby boy girl man woman",
    "hamster mouse rabbit shrew squirrel",
    "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "bus pickup_truck streetcar tractor train",
)


def _from_pixels(name: str, size: int, most: int, trainers: list[Trainer], inputs: Inputs) -> Iterator[Classifier]:
    domains = cache(partial(_shifted, inputs, name, size, most, 24, 900))

    def outputs(trainer: Trainer) -> Arrays:
        return flat(trained(trainer, domains(), 0.75 if most > 8000 else 0.45))

    if inputs.small:
        trainers = [partial(resnets, seen=300, width=4) if name == "digits" else _perceptron(8)]
    for number, trainer in enumerate(trainers):
        yield Classifier("network", nested(inputs.once(f"pixels_{_stem(name)}_{number}", outputs, trainer), Outputs))


def embedded(inputs: Inputs, domains: dict[str, Domain]) -> dict[str, Domain]:
    """With the features of `BACKBONE` in place of the images."""
    model = load_model(inputs.resnet50(BACKBONE))
    return {name: domain._replace(inputs=model.run(domain.inputs).features) for name, domain in domains.items()}


def _features(inputs: Inputs, *dataset: object) -> Arrays:
    return flat(embedded(inputs, _shifted(inputs, *dataset)))


def _subpopulations(whole: Domain, names: list[str], rng: np.random.Generator) -> dict[str, Domain]:
    """Home has three classes of each kind. The shifts have the other two, or all five."""
    kind_of, is_home = np.full(len(names), -1), np.zeros(len(names), bool)
    for kind, members in enumerate(rng.permutation(_KINDS)[: rng.integers(4, len(_KINDS) + 1)]):
        members = rng.permutation([names.index(name) for name in members.split()])
        kind_of[members], is_home[members[:3]] = kind, True
    parts = {HOME: is_home, "subpopulation_0": (kind_of >= 0) & ~is_home, "subpopulation_1": kind_of >= 0}
    whole = whole._replace(labels=kind_of[classes := whole.labels])
    return {name: Domain(*(x[chosen[classes]] for x in whole)) for name, chosen in parts.items()}


def _moved_home(domains: dict[str, Domain], rng: np.random.Generator) -> dict[str, Domain]:
    """Half the time, a shifted domain is home, and the plain one a shift of that kind."""
    name = rng.choice([name for name, domain in domains.items() if len(domain.ids) >= 150 or name == HOME])
    return domains if rng.random() < 0.5 else domains | {HOME: domains[name], name: domains[HOME]}


def _heads(name: str, options: list[int], count: int, inputs: Inputs) -> Iterator[Classifier]:
    domains = nested(inputs.once(f"features_{_stem(name)}", _features, inputs, name, *options), Domain)
    rng = seeded(name)
    for _ in range(1 if inputs.small else count):
        if name == "cifar100/test":
            own = _subpopulations(domains[HOME], sorted(x.name for x in (inputs.data / name).iterdir()), rng)
        else:
            own = _moved_home(domains, rng)
        trainer = _perceptron(128) if rng.random() < 0.2 else logistic(10 ** rng.uniform(-2.5, 0.5))
        yield Classifier("head", trained(trainer, own))


def _table(number: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two real tables, and then synthetic ones: easy and hard, with even and uneven classes."""
    if number < 4:
        rows, labels = (load_digits, load_breast_cancer)[number % 2](return_X_y=True)
        return rows / rows.std(0) if number % 2 else rows, labels
    classes, width = rng.choice([2, 2, 2, 3, 5, 8]), rng.integers(8, 40)
    shares = rng.permutation(np.geomspace(1, rng.choice([1, 0.5, 0.15, 0.04]), classes))
    options = {"n_classes": classes, "weights": shares / shares.sum(), "random_state": number}
    hardness = {"class_sep": rng.uniform(0.4, 2.5), "flip_y": rng.choice([0, 0.01, 0.1])}
    return make_classification(3000, width, n_informative=rng.integers(4, width - 2), **options, **hardness)


def _blobs(classes: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels, width = np.arange(max(2400, 14 * classes)) % classes, rng.choice([16, 32, 64, 128])
    centers = rng.uniform(2.5, 6) / np.sqrt(width) * rng.normal(size=(classes, width))
    return centers[labels] + rng.normal(size=(len(labels), width)), labels


def _from_tables(fold: int, inputs: Inputs) -> Iterator[Classifier]:
    trainers = (
        partial(from_sklearn, RandomForestClassifier(40)),
        logistic(1),
        partial(from_sklearn, HistGradientBoostingClassifier(max_iter=20, learning_rate=0.25, max_depth=4)),
        _perceptron(64),
        partial(from_sklearn, ExtraTreesClassifier(40)),
    )
    rng = seeded(f"tables{fold}")
    tables = [(*_table(number, rng), trainers[number % 5]) for number in range(fold, 6 if inputs.small else 45, FOLDS)]
    for classes in ((3, 4, 5) if inputs.small else (3, 5, 8, 10, 15, 20, 40, 100, 300))[fold::FOLDS]:
        tables.append((*_blobs(classes, rng), logistic(0.1)))
    for rows, labels, trainer in tables:
        home = shuffled(rows.astype(np.float32), labels)
        copies = {kind: home._replace(inputs=copy) for kind, copy in shifted_tables(home.inputs, rng).items()}
        yield Classifier("table", trained(trainer, {HOME: home} | copies))


GROUPS = [
    *(Group(f"networks on {x[0]}", _FOLD_OF[x[0]], 420, partial(_from_pixels, *x)) for x in _FROM_PIXELS),
    *(
        Group(f"heads on {name}", _FOLD_OF[name], 900 // count, partial(_heads, name, options, count))
        for name, *options, count in _FROM_BACKBONE
    ),
    *(Group(f"tables {fold}", fold, 50, partial(_from_tables, fold)) for fold in range(FOLDS)),
]
