"""Training the paper's ResNet-20 (64x64, batch 128, Adam, class weights, L2, noise on the fly) on synthetic images.

Every side keeps freed memory, as our commands do. A peer trains one seed at a time on every core.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from support.harness import Case, Work
from support.inputs import Inputs

from benchmarks import peers
from latent_ood import runtime
from latent_ood.parallel import usable_cores

BATCH, SIGMA = 128, 1.2
FLOPS = 0.98e9  # for one image, forward and backward


def examples(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, labels and weights. The label shows in the brightness, so the loss can fall."""
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=count, dtype=np.int32)
    images = rng.uniform(-0.1, 0.1, (count, 64, 64, 1)) + (labels[:, None, None, None] - 4.5) / 5
    return images.astype(np.float32), labels, np.ones(count, np.float32)


def blocks(small: bool) -> int:
    """In each stage. A rehearsal's time goes into compiling them."""
    return 1 if small else 3


def rounds(small: bool) -> int:
    """glibc's heap grows now and then in a network's first calls, and the system is slow to supply it."""
    return 0 if small else 7


def initial_variables(blocks: int) -> dict[str, Any]:
    import jax

    from latent_ood.models.resnet20 import ResNet20

    batch = jax.ShapeDtypeStruct((1, 64, 64, 1), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(ResNet20(10, blocks=blocks).lazy_init(jax.random.key(0), batch))


def ours(blocks: int, count: int, seeds: int, epochs: int, dtype: str = "float32", **trainer_options: bool) -> Work:
    """`seeds` train side by side. Each side's work returns its last epoch's loss."""
    runtime.configure()
    from latent_ood.models.resnet20 import ResNet20
    from latent_ood.training.augment import clipped_noise
    from latent_ood.training.optimizers import build_optimizer
    from latent_ood.training.seeds import SeedTrainer
    from latent_ood.training.step import Examples, Recipe, initial_state

    network, adam = ResNet20(10, blocks=blocks, dtype=dtype), partial(build_optimizer, learning_rate=1e-3)
    recipe = Recipe(network, partial(clipped_noise, sigma=SIGMA), 500, BATCH, adam, l2=1e-4)
    data = Examples(*examples(count))
    trainer = SeedTrainer(recipe, data, seeds, **trainer_options)
    state = trainer.stack([initial_state(recipe, seed, data) for seed in range(seeds)])

    def work() -> float:
        nonlocal state
        for epoch in range(epochs):
            state, history = trainer.start_epoch(state, epoch)
        return trainer.mean_metrics(history)[0]["loss"]

    return work


def _keras(blocks: int, count: int, epochs: int, xla: bool = False) -> Work:
    runtime.reuse_freed_memory()
    model = peers.keras_resnet20(blocks)
    import keras
    import tensorflow as tf

    def add_noise(x: Any, *rest: Any) -> tuple[Any, ...]:
        return tf.clip_by_value(x + tf.random.normal(tf.shape(x), stddev=SIGMA), -1, 1), *rest

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss, jit_compile=xla)
    data = tf.data.Dataset.from_tensor_slices(examples(count)).shuffle(count).batch(BATCH).map(add_noise).prefetch(2)
    return lambda: model.fit(data, epochs=epochs, verbose=0, shuffle=False).history["loss"][-1]


def pytorch(
    variables: dict[str, Any], count: int, epochs: int, device: str = "cpu", compile_mode: str | None = None
) -> Work:
    runtime.reuse_freed_memory()
    import torch

    torch.backends.cudnn.benchmark = True
    model = peers.torch_resnet20(variables).to(device)
    images, labels, weights = (torch.from_numpy(array).to(device) for array in examples(count))
    kernels, others = ([p for p in model.parameters() if (p.ndim == 4) == wanted] for wanted in (True, False))
    optimizer = torch.optim.Adam([{"params": kernels, "weight_decay": 2e-4}, {"params": others}], eps=1e-7, fused=True)

    def batch_loss(rows: Any) -> Any:
        noisy = (images[rows] + SIGMA * torch.randn_like(images[rows])).clamp(-1, 1).permute(0, 3, 1, 2)
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            losses = torch.nn.functional.cross_entropy(model(noisy), labels[rows].long(), reduction="none")
            return (weights[rows] * losses).mean()

    step = torch.compile(batch_loss, mode=compile_mode, dynamic=False) if compile_mode else batch_loss

    def work() -> float:
        for _ in range(epochs):
            total = 0
            for rows in torch.randperm(count, device=device).split(BATCH):
                optimizer.zero_grad()
                (loss := step(rows)).backward()
                optimizer.step()
                total = total + loss.detach() * len(rows) / count
        return float(total + 1e-4 * sum(kernel.detach().square().sum() for kernel in kernels))

    return work


def _all_learn(losses: dict[str, float]) -> tuple[bool, str]:
    """Chance, with the L2 term, is 2.45."""
    listed = ", ".join(f"{loss:.2f} ({name})" for name, loss in losses.items())
    return all(loss < 2.45 for loss in losses.values()), f"last loss {listed}"


def case(name: str, sides: dict[str, Callable[[], Work]], images: int) -> Case:
    return Case(name, sides, _all_learn, FLOPS * images, images, fresh=True)


def cases(inputs: Inputs) -> Iterator[Case]:
    count, seeds, epochs = (8, 2, 4) if inputs.small else (2 * BATCH, min(usable_cores(), 8), 1)
    depth = blocks(inputs.small)
    sides = {
        "ours, a seed a core": partial(ours, depth, count, seeds, epochs),
        "ours, one seed": partial(ours, depth, count, 1, seeds * epochs),
        "Keras": partial(_keras, depth, count, seeds * epochs),
        "Keras, XLA": partial(_keras, depth, count, seeds * epochs, xla=True),
        "PyTorch": partial(pytorch, initial_variables(depth), count, seeds * epochs),
    }
    yield case("ResNet-20 training", sides, count * seeds * epochs)._replace(rounds=rounds(inputs.small))
