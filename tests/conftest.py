import compileall
import gc
import logging
import os
from pathlib import Path

import pytest
import torch
from paths import HELPERS, ROOT
from sampling import FULL

from dfl_dist.randomness import seeded

TIMEOUTS = {"unit": 180, "integration": 600, "system": 900}  # seconds

# Tests run side by side, and start processes of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_MODE="offline", HF_HUB_OFFLINE="1")
# Libraries are keyed by their source, so later test runs can use them again.
os.environ["DFL_DIST_CACHE"] = str(ROOT / ".native_cache")
# The fork server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(HELPERS), os.getenv("PYTHONPATH")]))
torch.set_num_threads(1)


def pytest_configure(config):
    """Where Python writes no bytecode, each process that a test starts would compile the package again."""
    if not hasattr(config, "workerinput"):
        for folder in (ROOT / "dfl_dist", HELPERS):
            compileall.compile_dir(folder, quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lives for ever, so the garbage collector need never look at it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """No test may leave runs/ or data/ in the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whichever tests ran before it."""
    with seeded(0):
        yield


@pytest.fixture(autouse=True, scope="module")
def _quiet_log():
    """A run sets the log's level for good. Each file starts without that, as it does when it runs alone."""
    logging.getLogger("dfl_dist").setLevel(logging.NOTSET)


def pytest_collection_modifyitems(items):
    """Gives each test its tier's timeout, which none needs."""
    for item in items:
        tier = item.path.relative_to(Path(__file__).parent).parts[0]
        item.add_marker(pytest.mark.timeout(TIMEOUTS[tier] * (10 if FULL else 1)))
    items.sort(
        key=lambda item: "system" not in item.nodeid.split("/")
    )  # so that no long test is left to the end


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With DFL_DIST_REQUIRE_ALL=1, as in CI, only a GPU test may skip."""
    report = yield
    if (
        report.skipped
        and os.environ.get("DFL_DIST_REQUIRE_ALL") == "1"
        and not item.get_closest_marker("gpu")
    ):
        report.outcome, report.longrepr = "failed", f"this test must not skip here: {report.longrepr[-1]}"
    return report
