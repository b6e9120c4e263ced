"""Run under torchrun: a command, after which the process group must be gone."""

import sys
from pathlib import Path

from prunery.cli.main import main

if __name__ == "__main__":
    status = main()
    # They abort only one exit in many, so look for them where the system lists threads.
    threads = [each.read_text() for each in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), threads
    sys.exit(status)
