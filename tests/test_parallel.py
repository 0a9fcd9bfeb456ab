import subprocess
import sys
import threading

import pytest

from latent_ood import parallel


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 4)


def test_every_core_works_at_once_and_results_keep_their_order():
    together = threading.Barrier(4, timeout=60)

    def nested(item):
        together.wait()
        return parallel.in_parallel(lambda factor: factor * item, [1, 2])

    assert parallel.in_parallel(nested, range(12)) == [[item, 2 * item] for item in range(12)]


def test_the_first_items_error_is_raised_even_if_a_later_one_fails_sooner():
    later_failed = threading.Event()

    def fail(item):
        if item == 0:
            later_failed.wait(60)
        later_failed.set()
        raise IndexError(item)

    with pytest.raises(IndexError, match=r"^0$"):
        parallel.in_parallel(fail, range(100))


def test_a_forked_child_gets_threads_of_its_own():
    program = """
import os, threading
from latent_ood import parallel
parallel.usable_cores = lambda: 2
meet = lambda: parallel.in_parallel(threading.Barrier(2).wait, [60, 60])
meet()
if not os.fork():
    os._exit(sum(meet()) + 6)
print(os.waitstatus_to_exitcode(os.wait()[1]), threading.active_count(), sum(meet()))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "7 1 1\n"
