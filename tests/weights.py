"""A small random bottleneck ResNet, under the tensor names of timm or of transformers."""

import numpy as np
from safetensors.numpy import save_file

DEPTHS, WIDTH = (1, 1, 1, 2), 4


def random_tensors(layout):
    rng, tensors, timm = np.random.default_rng(0), {}, layout == "timm"

    def add(conv, norm, theirs, inputs, outputs, size):
        conv, norm = (conv, norm) if timm else (f"{theirs}.convolution", f"{theirs}.normalization")
        tensors[f"{conv}.weight"] = rng.normal(0, np.sqrt(2 / inputs) / size, (outputs, inputs, size, size))
        for part, low in (("weight", 0.5), ("bias", -0.2), ("running_mean", -0.3), ("running_var", 0.6)):
            tensors[f"{norm}.{part}"] = rng.uniform(low, low + 0.6, outputs)
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", "resnet.embedder.embedder", 3, WIDTH, 7)
    channels = WIDTH
    for stage, depth in enumerate(DEPTHS):
        width = WIDTH << stage
        for block in range(depth):
            at, theirs = f"layer{stage + 1}.{block}", f"resnet.encoder.stages.{stage}.layers.{block}"
            for i, shape in enumerate([(channels, width, 1), (width, width, 3), (width, 4 * width, 1)]):
                add(f"{at}.conv{i + 1}", f"{at}.bn{i + 1}", f"{theirs}.layer.{i}", *shape)
            if block == 0:
                add(f"{at}.downsample.0", f"{at}.downsample.1", f"{theirs}.shortcut", channels, 4 * width, 1)
            channels = 4 * width
    head = "fc" if timm else "classifier.1"
    tensors[f"{head}.weight"], tensors[f"{head}.bias"] = rng.normal(size=(5, channels)), rng.normal(size=5)
    return {name: array.astype(np.float32) for name, array in tensors.items()}


def write_weights(folder, layout="timm"):
    save_file(random_tensors(layout), folder / "model.safetensors")
    return folder
