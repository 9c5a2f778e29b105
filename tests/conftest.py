import gc
import os
import signal

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Test processes run side by side, and their tensors are too small to gain from threads.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the workers' NumPy, and every subprocess

# Tracing and importing make many objects that live on, which frequent collections only walk.
gc.set_threshold(50_000)

# A shell's background job starts with Ctrl-C ignored, and some tests interrupt a training.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported, which torch's compiler may do at any time.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection walks all that the imports and the cases have made.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
