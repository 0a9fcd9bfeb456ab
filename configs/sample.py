"""The shift study of Rainey et al., with the paper's recipe: train on simulated SAMPLE, test on measured.

    latent-ood download sample --out=DATA/sample
    latent-ood train --config=sample --config.data.root=DATA/sample --workdir=runs/sample

It is meant for a GPU: 20 million training images. The paper reports a mean class accuracy of 0.789 on the
measured chips; this config has not been run on the real simulation. `docs/reference/configuration.md` lists the keys.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "study": "shift",
            "num_seeds": 50,
            "data": {"name": "sample", "root": "", "format": "qpm", "size": 64, "seed": 0},
            "model": {"width": 16, "blocks": 3, "head": "linear"},
            "train": {
                "epochs": 500,
                "batch_size": 128,
                "learning_rate": 1e-3,
                "schedule": "constant",
                "noise_sigma": 1.2,
                "noise_probability": 1.0,
                "max_shift": 0,
                "max_contrast": 0.0,
                "l2": 1e-4,
                "label_smoothing": 0.0,
                "bn_momentum": 0.99,
                "dtype": "float32",
            },
            "run": {"seeds_per_device": 1, "checkpoint_seconds": 60.0},
            "optional": {"coil": "auto", "mstar30": "auto", "sample": "auto", "sample_format": "decibel"},
            "analysis": {
                "k": (1, 10, 100),
                "detectors": ("mahalanobis", "msp", "energy"),
                "alpha": 0.01,
                "copies_per_class": 1000,
                "rayleigh_count": 7200,
                "folds": 5,
                "divergence_size": 1000,
            },
        }
    ).lock()
