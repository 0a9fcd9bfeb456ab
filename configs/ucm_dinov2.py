"""The open-set study on DINOv2-small, with all but its last block frozen, and computed once. It suits a CPU.

    latent-ood train --config=ucm_dinov2:1 --config.data.root=DATA/ucmerced --workdir=runs/dino1

It takes the same settings as `ucm`. `docs/results/open-set.md` has its time and results.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config


def get_config(setting: str = "") -> ConfigDict:
    config = load_config(f"ucm_cpu:{setting}")
    config.model.weights = "facebook/dinov2-small"
    config.model.frozen_blocks = 11
    config.train.learning_rate = 1e-3
    return config
