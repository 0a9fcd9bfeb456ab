"""Running the sides of a case in turns, and comparing them."""

import gc
import multiprocessing
import platform
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from latent_ood.parallel import usable_cores

Work = Callable[[], Any]  # does the job once, and returns its answer
_LONG_SECONDS = 30  # a case that has run this long stops after two warm rounds
_PACKAGES = ("jax", "numpy", "faiss-cpu", "torch", "pytorch-ood", "keras", "tensorflow")


class Inputs(NamedTuple):
    data: Path | None
    cache: Path
    small: bool


class Case(NamedTuple):
    name: str
    sides: dict[str, Callable[[], Work]]  # names that start with "ours" are; each prepares its work, untimed
    compare: Callable[[dict[str, Any]], tuple[bool, str]] | None = None  # of the answers: do they agree, and how well
    flops: float = 0  # of the plain way to do the job
    items: int = 0  # images, for a rate
    fresh: bool = False  # in new processes, because it changes their settings
    gflops: float = 0  # the limit, where it is not the host's


def product_gflops(xp: Any, size: int, dtype: Any, **options: Any) -> int:
    """The limit: the best of a few large matrix products, by NumPy or `jax.numpy`."""
    (left, right), seconds = (xp.ones((size, size), dtype) for _ in range(2)), []
    for _ in range(6):
        start = time.perf_counter()
        float(xp.matmul(left, right, **options)[0, 0])
        seconds.append(time.perf_counter() - start)
    return round(2 * size**3 / min(seconds) / 1e9)


def machine() -> dict[str, Any]:
    facts = {"processor": platform.machine(), "cores": usable_cores(), "python": platform.python_version()}
    with suppress(OSError, TypeError):
        facts["processor"] = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    return facts | {"gflops": product_gflops(np, 3072, np.float32)}


def memory_mb(field: str) -> float:
    """A field of Linux's /proc/self/status; elsewhere NaN."""
    with suppress(OSError, TypeError):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return float("nan")


def _card_peak_mb() -> float:
    """The most that this process has held on a GPU, inputs included; 0 if it used none."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    if jax := sys.modules.get("jax"):
        return sum((x.memory_stats() or {}).get("peak_bytes_in_use", 0) for x in jax.local_devices()) / 2**20
    return 0


def _serve(pipe: Connection) -> None:
    work, before = None, 0.0
    while True:
        try:
            if (prepare := pipe.recv()) is not None:
                work = None
                gc.collect()
                work, before = prepare(), memory_mb("VmRSS")
                with suppress(OSError):
                    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            start = time.perf_counter()
            answer = work()
            pipe.send((time.perf_counter() - start, memory_mb("VmHWM") - before, _card_peak_mb(), answer))
        except EOFError:
            return
        except Exception as error:  # a missing peer, or a candidate out of memory: the others still count
            traceback.print_exc(limit=-1)
            pipe.send(repr(error)[:200])


def run(cases: Iterable[Case], rounds: int) -> Iterator[dict[str, Any]]:
    pipes: dict[str, Connection] = {}
    try:
        yield from _run(cases, rounds, pipes)
    finally:
        pipes.clear()


def _run(cases: Iterable[Case], rounds: int, pipes: dict[str, Connection]) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    for case in cases:
        if case.fresh:
            pipes.clear()  # closing a pipe ends its process
        for name in case.sides.keys() - pipes.keys():
            pipes[name], theirs = context.Pipe()
            context.Process(target=_serve, args=(theirs,)).start()  # as a daemon, scikit-learn would use one core
            theirs.close()
        runs, failures, began = {name: [] for name in case.sides}, {}, time.monotonic()
        for turn in range(1 + rounds):
            for name in [name for name in case.sides if name not in failures]:
                time.sleep(0.2)  # lets the last side's threads stop spinning
                pipes[name].send(None if turn else case.sides[name])
                try:
                    reply = pipes[name].recv()
                except EOFError:
                    reply, _ = "its process died", pipes.pop(name)
                if isinstance(reply, str):
                    failures[name] = reply
                else:
                    runs[name].append(reply)
            if turn >= 2 and time.monotonic() - began > _LONG_SECONDS:
                break
        yield _result(case, {name: own for name, own in runs.items() if name not in failures}, failures)


def _result(case: Case, runs: dict[str, list[Any]], failures: dict[str, str]) -> dict[str, Any]:
    sides = {
        name: {
            "warm_s": statistics.median(x[0] for x in own[1:]),
            "cold_s": own[0][0],
            "peak_mb": own[-1][1],
            "card_mb": own[-1][2],
        }
        for name, own in runs.items()
    }
    ours = min((side["warm_s"] for name, side in sides.items() if name.startswith("ours")), default=None)
    ratios = {name: side["warm_s"] / ours for name, side in sides.items() if ours and not name.startswith("ours")}
    agree, detail = None, ""
    if case.compare and ours:
        agree, detail = case.compare({name: own[-1][-1] for name, own in runs.items()})
    if failures:
        agree, detail = False, f"{detail} {failures}"
    work = {"flops": case.flops, "items": case.items, "gflops": case.gflops}
    return {
        "name": case.name,
        "sides": sides,
        "ratios": ratios,
        "agree": None if agree is None else bool(agree),
        "detail": detail,
    } | work


def described(result: dict[str, Any], gflops: float) -> str:
    gflops = result["gflops"] or gflops
    lines = [f"{result['name']}  {result['detail']}{'  FAILED' * (result['agree'] is False)}"]
    for name, side in result["sides"].items():
        line = f"  {name:26}{side['warm_s']:10.4f} s  cold {side['cold_s']:7.3f} s  +{side['peak_mb']:5.0f} MB"
        line += f"  {side['card_mb']:6.0f} MB on the card" if side["card_mb"] else ""
        line += f"  {result['flops'] / side['warm_s'] / gflops / 1e9:5.0%} of the limit" if result["flops"] else ""
        line += f"  {result['items'] / side['warm_s']:8.1f} images/s" if result["items"] else ""
        lines.append(line + (f"  we are {result['ratios'][name]:.2f}x" if name in result["ratios"] else ""))
    return "\n".join(lines)
