import gc
import signal
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def _seeded_and_tidy(request):
    # Seeding the devices too takes milliseconds, which is longer than most tests.
    (torch if request.node.get_closest_marker("cuda") else torch.default_generator).manual_seed(0)
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


def pytest_collection_finish():
    """Keep the garbage collector from searching the imported libraries again and again."""
    gc.freeze()


def pytest_report_header():
    return f"tests marked cuda run on: {torch.cuda.get_device_name() if HAS_GPU else 'a simulated device'}"


@pytest.fixture(autouse=True)
def _cpu_unless_marked(request, monkeypatch):
    """Exact comparisons are of the CPU, so only tests marked cuda see a GPU: the real one, or else a simulated one."""
    if request.node.get_closest_marker("cuda") is None:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not HAS_GPU:
        request.getfixturevalue("simulated")


@pytest.fixture
def simulated():
    """The simulated CUDA device, also where there is a GPU. A hazard that it reports fails the test."""
    from tests.simulated_cuda import simulated_cuda

    with simulated_cuda() as device:
        yield device
    if device.hazards:
        pytest.fail("\n".join(sorted(set(device.hazards))), pytrace=False)


@pytest.fixture
def threads():
    """Sets the number of torch's threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data in ../shared/data")
    return folder


@pytest.fixture
def python():
    """Runs code in a new process and returns what it printed."""

    def run(code, cwd=ROOT):
        head = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        done = subprocess.run([sys.executable, "-c", head + code], cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
