"""Times ResNet-20 training on the CPU against Keras on TensorFlow, in turns, in one run.

    pip install ".[benchmark]" && python scripts/benchmark_training.py

Both sides train the paper's network (64x64, batch 128, Adam, class weights, L2) on the same random images,
and both make their noise on the fly. Each runs in a process of its own with every core, while the other waits.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from workloads import BATCH, SIGMA, paper_recipe, random_examples

from latent_ood import runtime

Epoch = Callable[[], int]  # trains once over the images, and returns how many it saw


def ours(steps: int, one_seed: bool) -> Epoch:
    import jax

    from latent_ood.training.seeds import SeedTrainer
    from latent_ood.training.step import initial_state

    runtime.configure()
    seeds = 1 if one_seed else jax.local_device_count()
    recipe, examples = paper_recipe(), random_examples(steps * BATCH)
    trainer = SeedTrainer(recipe, examples, seeds)
    state = trainer.stack([initial_state(recipe, seed, examples) for seed in range(seeds)])

    def epoch() -> int:
        nonlocal state
        state, _ = trainer.train_epoch(state, 0)
        return steps * BATCH * seeds

    return epoch


def keras_peer(steps: int, jit_compile: bool) -> Epoch:
    os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3")
    import keras
    import tensorflow as tf
    from keras import layers

    def conv(x: keras.KerasTensor, channels: int, size: int = 3, stride: int = 1) -> keras.KerasTensor:
        penalty = keras.regularizers.L2(1e-4)
        x = layers.Conv2D(channels, size, stride, "same", kernel_initializer="he_normal", kernel_regularizer=penalty)(x)
        return layers.BatchNormalization()(x) if size == 3 else x

    images = keras.Input((64, 64, 1))
    x = layers.ReLU()(conv(images, 16))
    for channels in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = channels // x.shape[-1]
        y = conv(layers.ReLU()(conv(x, channels, stride=stride)), channels)
        x = layers.ReLU()(y + (x if stride == 1 else conv(x, channels, 1, stride)))
    model = keras.Model(images, layers.Dense(10)(layers.Flatten()(layers.AveragePooling2D(8)(x))))
    assert model.count_params() == 276_074
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-3), loss, jit_compile=jit_compile)

    def add_noise(x: tf.Tensor, *rest: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tf.clip_by_value(x + tf.random.normal(tf.shape(x), stddev=SIGMA), -1, 1), *rest

    data = tf.data.Dataset.from_tensor_slices(tuple(random_examples(steps * BATCH)[:3]))
    data = data.shuffle(steps * BATCH).batch(BATCH, drop_remainder=True).map(add_noise).prefetch(2)

    def epoch() -> int:
        model.fit(data, verbose=0, shuffle=False)
        return steps * BATCH

    return epoch


def serve(pipe: Connection, build: Callable[[int, bool], Epoch], steps: int, option: bool) -> None:
    runtime.reuse_freed_memory()  # for every side
    epoch = build(steps, option)
    while pipe.recv():
        start = time.perf_counter()
        pipe.send(epoch() / (time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=4, help="batches in each timing")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keras-xla", action="store_true", help="also time Keras with jit_compile=True")
    args = parser.parse_args()
    sides = {"Keras": (keras_peer, False), "ours, a seed a core": (ours, False), "ours, one seed": (ours, True)}
    if args.keras_xla:
        sides["Keras, XLA"] = (keras_peer, True)

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, (build, option) in sides.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, build, args.steps, option), daemon=True).start()
        theirs.close()
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + args.rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            rates[name].append(pipe.recv())

    warm = {name: statistics.median(values[1:]) for name, values in rates.items()}
    best_peer = max(rate for name, rate in warm.items() if name.startswith("Keras"))
    for name, values in rates.items():
        pipes[name].send(False)
        spread = f"{min(values[1:]):.0f} to {max(values[1:]):.0f}"
        print(f"{name:20} {warm[name]:6.1f} images/s ({spread})  {warm[name] / best_peer:.2f}x Keras")


if __name__ == "__main__":
    main()
