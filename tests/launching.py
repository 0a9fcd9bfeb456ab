"""Ways to start several processes on this machine."""

import os
import shutil
import socket

import pytest

# The one on the PATH, and any others in TEST_MPIRUN: .ci/run names Open MPI 5's there.
MPIRUNS = [path for path in (shutil.which("mpirun"), *os.environ.get("TEST_MPIRUN", "").split(os.pathsep)) if path]
each_mpirun = pytest.mark.parametrize(
    "mpirun", MPIRUNS or [pytest.param(None, marks=pytest.mark.skip(reason="Open MPI is not installed"))]
)


def two_ranks(mpirun):
    # Unbound, because on another number of cores sums round otherwise.
    return [mpirun, "-n", "2", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
