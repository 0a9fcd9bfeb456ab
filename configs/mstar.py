"""The shift study on measured MSTAR chips: train at 17°, test at 15° and on shifted and foreign data.

    latent-ood train --config=mstar --config.data.root=DATA/mstar10 --workdir=runs/mstar

A short recipe, chosen on the validation part, that suits a CPU. `docs/results/shift-study.md` has its time and results.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config() -> ConfigDict:
    config = load_config("sample")
    config.num_seeds = 4
    config.data.name = "mstar"
    config.train.epochs = 12
    config.train.batch_size = 16
    config.train.learning_rate = 2e-3
    config.train.schedule = "cosine"
    config.train.noise_sigma = 0.2
    config.train.noise_probability = 0.5
    config.train.max_shift = 3
    config.train.max_contrast = 0.2
    config.train.label_smoothing = 0.1
    config.train.bn_momentum = 0.95
    return config
