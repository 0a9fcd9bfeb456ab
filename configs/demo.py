"""The shift study in miniature, on built-in synthetic chips. It downloads nothing.

    latent-ood train --config=demo --workdir=runs/demo

About a minute on two cores. Its figures show how the study works, and say nothing about real radar data.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config() -> ConfigDict:
    config = load_config("sample")
    config.num_seeds = 4
    config.data.name = "synthetic"
    config.data.size = 32
    config.model.width = 8
    config.model.blocks = 1
    config.train.epochs = 12
    config.train.batch_size = 30
    config.train.learning_rate = 5e-3
    config.train.schedule = "cosine"
    config.train.noise_sigma = 0.6
    config.train.bn_momentum = 0.9
    config.analysis.copies_per_class = 200
    config.analysis.rayleigh_count = 500
    config.analysis.divergence_size = 300
    return config
