"""Large steps run on torch's own threads."""

import subprocess
import sys

import pytest

START = """
import os, signal, threading, torch, trackopt.torch
torch.set_num_threads(2)
x = torch.nn.Parameter(torch.zeros(2**21))
x.grad = torch.ones_like(x)
optimizer = trackopt.torch.SGD([x], lr=1.0)
optimizer.step()

def is_whole():
    values = x.detach().numpy()
    return bool((values == -int(optimizer.state[x]["step"])).all())
"""
SCRIPTS = {
    "no thread of ours": "assert threading.active_count() == 1 and is_whole()",
    "fork": """
if (child := os.fork()) == 0:
    signal.alarm(30)
    optimizer.step()
    os._exit(not is_whole())
assert os.waitpid(child, 0)[1] == 0
""",
    "interrupts": """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(40):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + 0.0001 * turn)
        while True:
            optimizer.step()
    except KeyboardInterrupt:
        assert is_whole()
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_on_torch_s_pool(name):
    subprocess.run([sys.executable, "-c", START + SCRIPTS[name]], check=True, timeout=120)
