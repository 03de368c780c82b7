"""The `mapc` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # The command deals with interrupts itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["mapc", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
