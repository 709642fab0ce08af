"""`python -m tests.cuda.host MODULE ARGUMENTS...` runs a module with CuPy on the host."""

import runpy
import sys

from tests.cuda.host import runtime

runtime.install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
