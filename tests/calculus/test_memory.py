import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, numpy, torch
from cnf.calculus.memory import reusing_memory

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        [numpy.ones(2**18, "float32") for _ in range(12)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

with reusing_memory(2**18, torch.zeros(())):
    within = faults()
print(within, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_freed_memory_is_reused_within_the_scope_and_only_there():
    output = subprocess.check_output([sys.executable, "-c", FAULTS], text=True)
    within, after = map(int, output.split())
    assert 5 * within < after
