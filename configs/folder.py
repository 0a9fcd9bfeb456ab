"""The shift study on your own photographs: many seeds of a small ResNet, trained from scratch.

    latent-ood train --config=folder --config.data.root=DATA/mine --workdir=runs/mine \\
        --config.data.tests=DATA/night,DATA/other

`data.root` has a subfolder for each class. A test folder's images count toward accuracy if they lie in a subfolder of
the same name, and are otherwise only screened. On a CPU, a seed takes about a minute for each 200 images.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config() -> ConfigDict:
    config = load_config("sample")
    config.num_seeds = 4
    config.data.name = "folder"
    config.model.blocks = 1
    config.train.epochs = 40
    config.train.batch_size = 32
    config.train.learning_rate = 5e-3
    config.train.schedule = "cosine"
    config.train.noise_sigma = 0.0
    config.train.max_shift = 4
    config.train.max_contrast = 0.2
    config.train.symmetries = 2
    config.train.label_smoothing = 0.1
    config.train.bn_momentum = 0.9
    config.analysis.k = (1, 10)
    config.analysis.alpha = 0.05
    return config
