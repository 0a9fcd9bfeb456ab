"""Running steps in other processes, against a deadline: a check, or the sides of a case in turns."""

import asyncio
import gc
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from support import machine
from support.worker import FAILED, OUT_OF_TIME, PASSED, JobError, Worker

Work = Callable[[], Any]  # does the job once, and returns its answer
Judge = Callable[[dict[str, Any]], tuple[bool, str]]  # whether the answers, by side, are good, and how good
Result = dict[str, Any]  # with at least a status and a detail

_LONG_SECONDS = 30  # a case that has run this long stops after two warm rounds
# What a peer needs, by its side's name up to any comma.
PEERS = {
    "alibi-detect": (),  # in an environment of its own
    "release": (),
    "JAX": (),
    "FAISS": ("faiss-cpu",),
    "Keras": ("keras", "tensorflow"),
    "PyTorch": ("torch",),
    "PyTorch with timm": ("torch", "timm"),
    "pytorch-ood": ("torch", "pytorch-ood"),
}


class Check(NamedTuple):
    name: str
    job: Callable[[], Result]


class Case(NamedTuple):
    name: str
    sides: dict[str, Callable[[], Work]]  # "ours...", "candidate..." or a peer; each prepares its work, untimed
    judge: Judge = lambda answers: (True, "")
    flops: float = 0  # of the plain way to do the job
    items: int = 0  # images, for a rate
    fresh: bool = False  # in processes of its own, because it changes their settings
    limit: str = "gflops"  # which of the machine's figures the flops are held against
    hurried: bool = False  # all sides prepare at once, and ours compile at once, which spoils only their cold times
    rounds: int = 0  # warm timings to take however long they last, where the first few may not be warm yet


class _Run(NamedTuple):
    seconds: float
    peak_mb: float
    card_mb: float
    answer: Any


def is_peer(side: str) -> bool:
    return not side.startswith(("ours", "candidate"))


async def run(
    steps: Sequence[Check | Case], record: Callable[[Result], None], rounds: int = 3, deadline: float = math.inf
) -> None:
    """One step after another. Each but the last leaves the rest a share of the time."""
    workers: dict[str, Worker] = defaultdict(Worker)
    try:
        for step in steps:
            began = time.monotonic()
            limit = began + (deadline - began) * (1 if step is steps[-1] else 0.6)
            try:
                if isinstance(step, Check):
                    result = await workers["check"].call(step.job, limit)
                else:
                    result = _compared(step, *await _measure(step, workers, rounds, limit))
            except JobError as error:
                result = error.record
            record(result | {"name": step.name, "seconds": round(time.monotonic() - began, 1)})
    finally:
        _close(workers)


def _close(workers: dict[str, Worker]) -> None:
    for worker in workers.values():
        worker.close()


_prepared: dict[str, Any] = {}  # in a side's process


def _prepare(side: Callable[[], Work]) -> None:
    _prepared.clear()
    gc.collect()
    _prepared.update(work=side(), resident_mb=machine.memory_mb("VmRSS"))
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak


def _timed() -> _Run:
    start = time.perf_counter()
    answer = _prepared["work"]()
    seconds = time.perf_counter() - start
    return _Run(seconds, machine.memory_mb("VmHWM") - _prepared["resident_mb"], machine.card_peak_mb(), answer)


async def _measure(
    case: Case, workers: dict[str, Worker], rounds: int, deadline: float
) -> tuple[dict[str, list[_Run]], dict[str, Result]]:
    """The runs of each side that finished, and why each of the others did not."""
    unmeasured = {
        name: {"status": "skipped", "detail": f"not installed: {', '.join(absent)}"}
        for name in filter(is_peer, case.sides)
        if (absent := machine.missing(PEERS[name.partition(",")[0]]))
    }
    runs: dict[str, list[_Run]] = {name: [] for name in case.sides if name not in unmeasured}

    async def attempt(name: str, job: Callable[[], _Run | None]) -> None:
        limit = (now := time.monotonic()) + 0.8 * (deadline - now)  # a side that hangs leaves the others some time
        try:
            if measured := await workers[name].call(job, limit):
                runs[name].append(measured)
        except JobError as error:  # such as a candidate out of memory: the others still count
            unmeasured[name] = error.record
            del runs[name]

    async def take_turns(job_of: Callable[[str], Callable], at_once: list[str]) -> None:
        await asyncio.gather(*(attempt(name, job_of(name)) for name in at_once))
        for name in [name for name in runs if name not in at_once]:
            if len(runs) > 1 and not case.hurried:
                await asyncio.sleep(0.2)  # lets the last side's threads stop spinning
            await attempt(name, job_of(name))

    if case.fresh:
        _close(workers)
    began = time.monotonic()
    await take_turns(lambda name: partial(_prepare, case.sides[name]), list(runs) if case.hurried else [])
    for turn in range(1 + max(rounds, case.rounds)):
        turn_began = time.monotonic()
        await take_turns(lambda _: _timed, [name for name in runs if case.hurried and not turn and not is_peer(name)])
        now = time.monotonic()
        has_enough = turn >= max(2, case.rounds) and now - began > _LONG_SECONDS
        if has_enough or (turn >= 1 and deadline - now < 2 * (now - turn_began)):
            break
    if case.fresh:
        _close(workers)
    return runs, unmeasured


def _compared(case: Case, runs: dict[str, list[_Run]], unmeasured: dict[str, Result]) -> Result:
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
    good, detail = case.judge({name: own[-1].answer for name, own in runs.items()}) if best else (True, "")
    statuses = {side["status"] for side in unmeasured.values()}
    return {
        "status": FAILED if not good or FAILED in statuses else OUT_OF_TIME if OUT_OF_TIME in statuses else PASSED,
        "detail": detail,
        "sides": sides,
        "unmeasured": unmeasured,
        "ratios": {name: x["warm_s"] / best for name, x in sides.items() if best and not name.startswith("ours")},
        "flops": case.flops,
        "items": case.items,
        "limit": case.limit,
    }


def described(result: Result, facts: dict[str, Any]) -> str:
    """`facts` are the machine's."""
    status = result["status"]
    lines = [f"{result['name']}  {result['detail']}{f'  {status.upper()}' * (status != PASSED)}"]
    for name, side in result.get("sides", {}).items():
        share = result["flops"] / side["warm_s"] / facts.get(result["limit"], math.nan) / 1e9
        line = f"  {name:32}{side['warm_s']:10.4f} s  cold {side['cold_s']:7.3f} s  +{side['peak_mb']:5.0f} MB"
        line += f"  {side['card_mb']:6.0f} MB on the card" if side["card_mb"] else ""
        line += f"  {share:5.0%} of the limit" if result["flops"] else ""
        line += f"  {result['items'] / side['warm_s']:8.1f} images/s" if result["items"] else ""
        lines.append(line + (f"  we are {result['ratios'][name]:.2f}x" if name in result["ratios"] else ""))
    lines += [f"  {name:32}{side['status']} ({side['detail']})" for name, side in result.get("unmeasured", {}).items()]
    return "\n".join(lines)
