"""The `cifar10` protocol with a ResNet-20 and a short schedule. It suits a CPU.

    latent-ood train --config=cifar10_cpu --config.data.root=DATA --workdir=runs/cifar10

`docs/results/benchmark.md` has its time and results.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar10")
    config.num_seeds = 2
    config.model.backbone = "resnet20"
    config.train.epochs = 15
    config.train.learning_rate = 0.2
    config.train.warmup = 0.15
    config.train.max_shift = 2
    config.train.shift_fill = "mirror"
    return config
