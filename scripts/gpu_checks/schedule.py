"""Running steps against a deadline. Each runs in another process, which is ended when its time is up."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from support.worker import OUT_OF_TIME, JobError, Worker

Result = dict[str, Any]  # with at least a status and a detail


class Step(NamedTuple):
    name: str
    job: Callable[..., Result]
    share: float = 0.5  # the most that it may take of its lane's remaining time, unless it is the last
    paces_itself: bool = False  # the job takes a deadline, so as to keep what it has measured by then


def run(lanes: Sequence[Sequence[Step]], deadline: float) -> Iterator[Result]:
    """Lanes run side by side, and a lane's steps in turn. Closing the iterator ends every process."""
    with ExitStack() as stack:
        for results in zip_longest(*(stack.enter_context(closing(_lane(steps, deadline))) for steps in lanes)):
            yield from filter(None, results)


def _lane(steps: Sequence[Step], deadline: float) -> Iterator[Result | None]:
    """Yields None while it waits."""
    with closing(Worker(own_group=True)) as worker:
        for step in steps:
            began = time.monotonic()
            if (allowed := (deadline - began) * (1 if step is steps[-1] else step.share)) <= 0:
                yield {"name": step.name, "status": OUT_OF_TIME, "detail": "not started", "seconds": 0}
                continue
            worker.send(partial(step.job, began + 0.9 * allowed) if step.paces_itself else step.job)
            while (now := time.monotonic()) < began + allowed and not worker.answers_by(now + 0.02):
                yield None
            try:
                result = worker.receive(began + allowed)
            except JobError as error:
                result = error.record
                worker.close()  # after an error on the card, every later call in that process may fail
            yield result | {"name": step.name, "seconds": round(time.monotonic() - began, 1)}
