"""The networks as PyTorch and Keras users build them."""

import os
from pathlib import Path
from typing import Any

import numpy as np


def keras_resnet20(blocks: int) -> Any:
    os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")
    import keras
    from keras import layers

    def conv(x: Any, channels: int, size: int = 3, stride: int = 1) -> Any:
        penalty = keras.regularizers.L2(1e-4)
        x = layers.Conv2D(channels, size, stride, "same", kernel_initializer="he_normal", kernel_regularizer=penalty)(x)
        return layers.BatchNormalization()(x) if size == 3 else x

    images = keras.Input((64, 64, 1))
    x = layers.ReLU()(conv(images, 16))
    for channels in np.repeat((16, 32, 64), blocks).tolist():
        stride = channels // x.shape[-1]
        y = conv(layers.ReLU()(conv(x, channels, stride=stride)), channels)
        x = layers.ReLU()(y + (x if stride == 1 else conv(x, channels, 1, stride)))
    model = keras.Model(images, layers.Dense(10)(layers.Flatten()(layers.AveragePooling2D(8)(x))))
    assert blocks != 3 or model.count_params() == 276_074
    return model


def timm_resnet(source: str) -> Any:
    """`source` is a hub name, or a folder with a narrower and shallower one's weights in timm's layout."""
    import timm
    from safetensors.torch import load_file

    if not Path(source).is_dir():
        return timm.create_model(f"hf_hub:{source}", pretrained=True)
    tensors = load_file(Path(source, "model.safetensors"))
    depths = [len({name.split(".")[1] for name in tensors if name.startswith(f"layer{s}")}) for s in (1, 2, 3, 4)]
    model = timm.create_model("resnet50", layers=depths)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensors[name]  # timm has no option for the stem's width, but a layer follows its weights' shape
    return model


def timm_dinov2(source: str) -> Any:
    """With fused attention. `source` is DINOv2-small's name in transformers, or a folder in timm's layout."""
    import timm
    import torch

    if Path(source).is_dir():
        return timm.create_model(f"local-dir:{source}", pretrained=True)
    # timm publishes the same weights for 518 pixels. Their positions are fitted to 224 as transformers fits them.
    name = "vit_small_patch14_dinov2.lvd142m"
    whole, model = (timm.create_model(name, pretrained=True, img_size=size) for size in (518, 224))
    square = whole.pos_embed.data[:, 1:].mT.unflatten(2, whole.patch_embed.grid_size)
    fitted = torch.nn.functional.interpolate(square, model.patch_embed.grid_size, mode="bicubic")
    model.pos_embed.data[:, 1:] = fitted.flatten(2).mT
    assert model.blocks[0].attn.fused_attn
    return model


def torch_resnet20(variables: dict[str, Any]) -> Any:
    """In channels-last layout, with the weights of our network."""
    import torch
    from torch import nn

    def tensor(array: Any) -> Any:
        return torch.from_numpy(np.array(array))

    def conv(params: dict[str, Any], stats: dict[str, Any] | None, stride: int = 1) -> Any:
        size, _, inputs, outputs = params["kernel"].shape
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2 if stride == 1 else 0)
        layer.load_state_dict({"weight": tensor(params["kernel"]).permute(3, 2, 0, 1), "bias": tensor(params["bias"])})
        if stats is None:
            return layer
        norm = nn.BatchNorm2d(outputs, 1e-3, 0.01)
        norm.weight.data, norm.bias.data = tensor(params["scale"]), tensor(params["offset"])
        norm.running_mean, norm.running_var = tensor(stats["mean"]), tensor(stats["variance"])
        return nn.Sequential(*[nn.ZeroPad2d((0, 1, 0, 1))] * (stride - 1), layer, norm)

    class Block(nn.Module):
        def __init__(self, params: dict[str, Any], stats: dict[str, Any]) -> None:
            super().__init__()
            stride = 1 + ("shortcut" in params)
            self.first = conv(params["conv1"], stats["conv1"], stride)
            self.second = conv(params["conv2"], stats["conv2"])
            self.shortcut = nn.Identity() if stride == 1 else conv(params["shortcut"], None, stride)

        def forward(self, x: Any) -> Any:
            return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()

    params, stats, head = variables["params"], variables["batch_stats"], nn.Linear(256, 10)
    kernel = tensor(params["head"]["kernel"]).reshape(4, 64, 10).permute(2, 1, 0).reshape(10, 256)
    head.load_state_dict({"weight": kernel, "bias": tensor(params["head"]["bias"])})
    blocks = [Block(params[name], stats[name]) for name in sorted(params) if name.startswith("stage")]
    stem = conv(params["stem"], stats["stem"])
    model = nn.Sequential(stem, nn.ReLU(True), *blocks, nn.AvgPool2d(8), nn.Flatten(), head)
    return model.to(memory_format=torch.channels_last)
