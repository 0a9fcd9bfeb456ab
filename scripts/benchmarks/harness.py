"""Running the sides of a case in turns, and comparing them."""

import gc
import math
import platform
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from support import installation
from support.worker import FAILED, OUT_OF_TIME, JobError, Worker

from latent_ood.parallel import usable_cores

Work = Callable[[], Any]  # does the job once, and returns its answer
Judge = Callable[[dict[str, Any]], tuple[bool, str]]  # of the sides' answers: are they good, and how good

_LONG_SECONDS = 30  # a case that has run this long stops after two warm rounds
_PACKAGES = ("jax", "numpy", "faiss-cpu", "torch", "pytorch-ood", "keras", "tensorflow")
# What a peer needs, by its side's name up to any comma.
_PEERS = {
    "FAISS": ("faiss-cpu",),
    "Keras": ("keras", "tensorflow"),
    "PyTorch": ("torch",),
    "PyTorch with timm": ("torch", "timm"),
    "pytorch-ood": ("torch", "pytorch-ood"),
}


class Inputs(NamedTuple):
    data: Path | None
    cache: Path
    small: bool

    @classmethod
    def of(cls, data: Path | None, cache: Path, small: bool) -> "Inputs":
        """What a rehearsal makes is kept apart, so that no full run takes it for its own."""
        return cls(data and data.resolve(), cache.resolve() / ("small" if small else ""), small)


class Case(NamedTuple):
    name: str
    sides: dict[str, Callable[[], Work]]  # "ours...", "candidate..." or a peer; each prepares its work, untimed
    check: Judge | None = None  # gets our answers alone
    compare: Judge | None = None  # gets all answers, if a peer gave one
    flops: float = 0  # of the plain way to do the job
    items: int = 0  # images, for a rate
    fresh: bool = False  # in new processes, because it changes their settings
    gflops: float = 0  # the limit, where it is not the host's
    hurried: bool = False  # all sides prepare at once, and ours compile at once, which spoils only their cold times


class _Run(NamedTuple):
    seconds: float
    peak_mb: float
    card_mb: float
    answer: Any


def is_peer(side: str) -> bool:
    return not side.startswith(("ours", "candidate"))


def missing_packages(side: str) -> list[str]:
    return installation.missing(_PEERS[side.partition(",")[0]]) if is_peer(side) else []


def product_gflops(xp: Any, size: int, dtype: Any, **options: Any) -> int:
    """The limit: the best of a few large matrix products, by NumPy or `jax.numpy`."""
    (left, right), seconds = (xp.ones((size, size), dtype) for _ in range(2)), []
    for _ in range(6):
        start = time.perf_counter()
        float(xp.matmul(left, right, **options)[0, 0])
        seconds.append(time.perf_counter() - start)
    return math.ceil(2 * size**3 / min(seconds) / 1e9)


def machine(small: bool) -> dict[str, Any]:
    facts = {"processor": platform.machine(), "cores": usable_cores(), "python": platform.python_version()}
    with suppress(OSError, TypeError):
        facts["processor"] = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    return facts | installation.versions(_PACKAGES) | {"gflops": product_gflops(np, 256 if small else 3072, np.float32)}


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


_prepared: dict[str, Any] = {}  # in a side's process


def _prepare(side: Callable[[], Work]) -> None:
    _prepared.clear()
    gc.collect()
    _prepared.update(work=side(), resident_mb=memory_mb("VmRSS"))
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak


def _timed() -> _Run:
    start = time.perf_counter()
    answer = _prepared["work"]()
    return _Run(time.perf_counter() - start, memory_mb("VmHWM") - _prepared["resident_mb"], _card_peak_mb(), answer)


def run(cases: Iterable[Case], rounds: int, deadline: float = math.inf) -> Iterator[dict[str, Any]]:
    workers: dict[str, Worker] = defaultdict(Worker)

    def close_all() -> None:
        for worker in workers.values():
            worker.close()

    try:
        for case in cases:
            if case.fresh:
                close_all()
            yield _result(case, *_measure(case, workers, rounds, deadline))
    finally:
        close_all()


def _measure(
    case: Case, workers: dict[str, Worker], rounds: int, deadline: float
) -> tuple[dict[str, list[_Run]], dict[str, dict[str, str]]]:
    """The runs of each side that finished, and why each of the others did not."""
    unmeasured = {
        name: {"status": "skipped", "detail": f"not installed: {', '.join(absent)}"}
        for name in case.sides
        if (absent := missing_packages(name))
    }
    runs: dict[str, list[_Run]] = {name: [] for name in case.sides if name not in unmeasured}

    def at_once(jobs: dict[str, Callable[[], _Run | None]]) -> None:
        jobs = {name: job for name, job in jobs.items() if name in runs}
        if jobs and len(runs) > 1:
            time.sleep(0.2)  # lets the last side's threads stop spinning
        limit = (now := time.monotonic()) + 0.8 * (deadline - now)  # a side that hangs leaves the others some time
        for name, job in jobs.items():
            workers[name].send(job)
        for name in jobs:
            try:
                if measured := workers[name].receive(limit):
                    runs[name].append(measured)
            except JobError as error:  # such as a candidate out of memory: the others still count
                unmeasured[name] = error.record
                del runs[name]

    began, alone = time.monotonic(), [[name] for name in runs]
    ours_together = [[name for name in runs if not is_peer(name)], *([name] for name in runs if is_peer(name))]
    for names in [list(runs)] if case.hurried else alone:
        at_once({name: partial(_prepare, case.sides[name]) for name in names})
    for turn in range(1 + rounds):
        turn_began = time.monotonic()
        for names in ours_together if case.hurried and not turn else alone:
            at_once(dict.fromkeys(names, _timed))
        now = time.monotonic()
        if (turn >= 2 and now - began > _LONG_SECONDS) or (turn >= 1 and deadline - now < 2 * (now - turn_began)):
            break
    return runs, unmeasured


def _result(case: Case, runs: dict[str, list[_Run]], unmeasured: dict[str, dict[str, str]]) -> dict[str, Any]:
    sides = {
        name: {
            "warm_s": statistics.median(x.seconds for x in own[1:]),
            "cold_s": own[0].seconds,
            "peak_mb": own[-1].peak_mb,
            "card_mb": own[-1].card_mb,
        }
        for name, own in runs.items()
    }
    best = min((side["warm_s"] for name, side in sides.items() if name.startswith("ours")), default=None)
    ratios = {name: side["warm_s"] / best for name, side in sides.items() if best and not name.startswith("ours")}
    answers = {name: own[-1].answer for name, own in runs.items()}
    ours = {name: answer for name, answer in answers.items() if not is_peer(name)}
    checked, own_detail = _judged(case.check if best else None, ours)
    agree, peer_detail = _judged(case.compare if best and len(ours) < len(answers) else None, answers)
    statuses = {side["status"] for side in unmeasured.values()}
    failed = False in (checked, agree) or FAILED in statuses
    return {
        "name": case.name,
        "status": FAILED if failed else OUT_OF_TIME if OUT_OF_TIME in statuses else "passed",
        "sides": sides,
        "unmeasured": unmeasured,
        "ratios": ratios,
        "checked": checked,
        "agree": agree,
        "detail": "; ".join(filter(None, (own_detail, peer_detail))),
        "flops": case.flops,
        "items": case.items,
        "gflops": case.gflops,
    }


def _judged(judge: Judge | None, answers: dict[str, Any]) -> tuple[bool | None, str]:
    if judge is None:
        return None, ""
    good, detail = judge(answers)
    return bool(good), detail


def described(result: dict[str, Any], gflops: float) -> str:
    gflops, status = result.get("gflops") or gflops, result["status"]
    lines = [f"{result['name']}  {result['detail']}{f'  {status.upper()}' * (status != 'passed')}"]
    for name, side in result.get("sides", {}).items():
        line = f"  {name:32}{side['warm_s']:10.4f} s  cold {side['cold_s']:7.3f} s  +{side['peak_mb']:5.0f} MB"
        line += f"  {side['card_mb']:6.0f} MB on the card" if side["card_mb"] else ""
        line += f"  {result['flops'] / side['warm_s'] / gflops / 1e9:5.0%} of the limit" if result["flops"] else ""
        line += f"  {result['items'] / side['warm_s']:8.1f} images/s" if result["items"] else ""
        lines.append(line + (f"  we are {result['ratios'][name]:.2f}x" if name in result["ratios"] else ""))
    lines += [f"  {name:32}{side['status']} ({side['detail']})" for name, side in result.get("unmeasured", {}).items()]
    return "\n".join(lines)
