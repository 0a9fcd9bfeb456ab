"""OpenOOD 1.5's CIFAR-10 protocol: a ResNet-18 for 100 epochs, and every detector against six OOD sets.

    latent-ood train --config=cifar10 --config.data.root=DATA --workdir=runs/cifar10

It is meant for a GPU. With `--config.train.dtype=bfloat16`, an H100 trains a seed to 95% accuracy in 90 seconds.
Each set is read from the first of its places below `DATA` that exists, and an OOD set with none is named as absent.
`docs/results/benchmark.md` has the results, and `docs/guides/benchmark.md` says where this differs from OpenOOD.
"""

from ml_collections import ConfigDict

from latent_ood.settings import load_config

_LISTS = "benchmark_imglist/cifar10"
_CIFAR10 = (
    "cifar-10-python.tar.gz",
    "cifar-10-binary.tar.gz",
    "cifar-10-batches-py",
    "cifar-10-batches-bin",
    "cifar10",
)
_CIFAR100 = ("cifar-100-python.tar.gz", "cifar-100-binary.tar.gz", "cifar-100-python", "cifar-100-binary", "cifar100")
_MNIST = ("t10k-images-idx3-ubyte.gz", "MNIST/raw/t10k-images-idx3-ubyte")
_SVHN = ("test_32x32.mat", "svhn/test_32x32.mat", "svhn:test")
_PLACES = ("val_256.tar", "val_256", "places365/val_256")


def _part(places: tuple[str, ...], part: str) -> tuple[str, ...]:
    return tuple(f"{place}:{part}" for place in places)


def get_config() -> ConfigDict:
    config = load_config("benchmark")
    config.num_seeds = 3
    config.data.center_crop = True
    config.data.train = (f"{_LISTS}/train_cifar10.txt", *_part((*_CIFAR10, "tfds:cifar10"), "train"))
    config.data.validation = (f"{_LISTS}/val_cifar10.txt",)
    config.data.test = (f"{_LISTS}/test_cifar10.txt", *_part((*_CIFAR10, "tfds:cifar10"), "test"))
    config.data.near = {
        "cifar100": (f"{_LISTS}/test_cifar100.txt", *_part((*_CIFAR100, "tfds:cifar100"), "test")),
        "tin": (f"{_LISTS}/test_tin.txt", *_part(("tiny-imagenet-200.zip", "tiny-imagenet-200", "tin"), "val")),
    }
    config.data.far = {
        "mnist": (f"{_LISTS}/test_mnist.txt", *_MNIST, *(f"mnist/{x}" for x in _MNIST), "mnist", "tfds:mnist:test"),
        "svhn": (f"{_LISTS}/test_svhn.txt", *_SVHN, "tfds:svhn_cropped:test"),
        "texture": (f"{_LISTS}/test_texture.txt", "dtd-r1.0.1.tar.gz:images", "dtd:images", "texture", "tfds:dtd"),
        "places365": (f"{_LISTS}/test_places365.txt", *_PLACES, "tfds:places365_small:validation"),
    }
    config.model.backbone = "resnet18"
    config.train.epochs = 100
    config.train.batch_size = 128
    config.train.optimizer = "sgd"
    config.train.learning_rate = 0.1
    config.train.warmup = 0.0
    config.train.weight_decay = 5e-4
    config.train.symmetries = 2
    config.train.max_shift = 4
    config.train.shift_fill = "black"
    config.analysis.detectors = ("all", "knn:k=50", "mahalanobis:relative")
    config.analysis.protocol = "OpenOOD"
    config.analysis.protocol_sizes = {
        **{"train": 50_000, "validation": 1000, "test": 9000, "cifar100": 9000, "tin": 7793},
        **{"mnist": 70_000, "svhn": 26_032, "texture": 5640, "places365": 35_195},
    }
    return config
