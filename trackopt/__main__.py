"""`python -m trackopt check`."""

import argparse
import sys

from trackopt.testing._check import check

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m trackopt")
    parser.add_argument("command", choices=["check"], help="run every rule on every installed backend")
    parser.parse_args()
    sys.exit(0 if check() else 1)
