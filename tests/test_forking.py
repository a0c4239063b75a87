import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading
import mxemu

class Gate:
    '''Lets the main thread fork just as the other begins to import this module.'''
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            reached.set()

def product():
    ones = [[1.0] * 32] * 32
    return float(mxemu.mfma(ones, ones, None, "bf16", "h100", strict=sys.argv[1] == "numba")[0, 0])

reached = threading.Event()
sys.meta_path.insert(0, Gate())
thread = threading.Thread(target=product)
thread.start()
assert reached.wait(300)
if not (child := os.fork()):
    signal.alarm(120)
    os._exit(product() != 32)
thread.join()
print(os.waitpid(child, 0)[1], product())
"""


@pytest.mark.parametrize(
    "module", ["numpy", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llvmlite", "numba"))]
)
def test_a_fork_during_another_threads_first_call(module):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, module]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == ("0 32.0", "")
