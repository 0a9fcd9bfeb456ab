"""The open-set study with all but ResNet-50's last block frozen, and computed once. It suits a CPU.

    latent-ood train --config=ucm_cpu:1 --config.data.root=DATA/ucmerced --workdir=runs/ucm1

It takes the same settings as `ucm`. `docs/results/open-set.md` has its time and results.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config(setting: str = "") -> ConfigDict:
    config = load_config(f"ucm:{setting}")
    config.data.size = 224
    config.model.frozen_blocks = 15
    config.train.crop = 1.0
    config.train.epochs = 5
    config.train.batch_size = 35
    config.train.learning_rate = 2e-2
    return config
