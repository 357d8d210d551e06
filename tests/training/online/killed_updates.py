"""Run one update again and again, killed just before its first change to a file, then its second, and so on.

    python -m tests.training.online.killed_updates FOLDER

Each run works on its own copy of FOLDER/start, named by its number. The last one is not killed.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from treelr_export.cli.main import run

import treelr_export.training.online.update  # noqa: F401  # loaded once, before the forks

COMMAND = ["update", "model.pkl", "new.csv", "-o", "model.pkl"]


def die_at(step):
    steps = itertools.count()

    def hook(event, arguments):
        writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(arguments[0]).endswith((".pkl", ".onnx")) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    import tests.training.online.streams  # noqa: F401  # the training libraries too

    folder = Path(sys.argv[1])
    for step in itertools.count():
        os.chdir(shutil.copytree(folder / "start", folder / str(step)))
        if not (child := os.fork()):
            die_at(step)
            os._exit(run(COMMAND))
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)
