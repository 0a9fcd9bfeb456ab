"""The keys of a shift study's config, and the values that each may take."""

from ml_collections import ConfigDict

from latent_ood import settings
from latent_ood.data.sample import FOLDERS
from latent_ood.errors import InputError
from latent_ood.settings import ANYTHING, FRACTION, FRACTION_OR_ZERO, POSITIVE, Rule, at_least, one_of

_SCHEMA: dict[str, tuple[type, Rule]] = {
    "study": (str, one_of("shift")),
    "num_seeds": (int, at_least(1)),
    "data.name": (str, one_of("sample", "mstar", "synthetic")),
    "data.root": (str, ANYTHING),
    "data.format": (str, one_of(*FOLDERS)),
    "data.size": (int, (lambda size: 16 <= size <= 512 and size % 8 == 0, "a multiple of 8 from 16 to 512")),
    "data.seed": (int, (lambda seed: 0 <= seed < 2**31, "from 0 to 2147483647")),
    "model.width": (int, at_least(1)),
    "model.blocks": (int, at_least(1)),
    "train.epochs": (int, at_least(1)),
    "train.batch_size": (int, at_least(1)),
    "train.learning_rate": (float, POSITIVE),
    "train.schedule": (str, one_of("constant", "cosine")),
    "train.noise_sigma": (float, at_least(0)),
    "train.noise_probability": (float, (lambda share: 0 < share <= 1, "above 0 and at most 1")),
    "train.max_shift": (int, at_least(0)),
    "train.l2": (float, at_least(0)),
    "train.label_smoothing": (float, FRACTION_OR_ZERO),
    "train.bn_momentum": (float, FRACTION_OR_ZERO),
    "train.dtype": (str, one_of("float32", "bfloat16")),
    "run.seeds_per_device": (int, at_least(1)),
    "run.checkpoint_seconds": (float, at_least(0)),
    "optional.coil": (str, ANYTHING),
    "optional.mstar30": (str, ANYTHING),
    "optional.sample": (str, ANYTHING),
    "optional.sample_format": (str, one_of(*FOLDERS)),
    "analysis.k": (tuple[int, ...], at_least(1)),
    "analysis.alpha": (float, FRACTION),
    "analysis.copies_per_class": (int, at_least(1)),
    "analysis.rayleigh_count": (int, at_least(1)),
    "analysis.folds": (int, at_least(2)),
    "analysis.divergence_size": (int, at_least(2)),
}


def validate(config: ConfigDict) -> None:
    settings.check(config, _SCHEMA)
    if len(set(config.analysis.k)) < len(config.analysis.k):
        raise InputError(f"analysis.k repeats a value: {config.analysis.k}")
    if config.train.max_shift >= config.data.size // 2:
        raise InputError(f"train.max_shift must be below half of data.size, not {config.train.max_shift}")
