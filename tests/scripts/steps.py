"""Steps that end in each way, for `test_report_runner.py`."""

import os
import signal
import time
from pathlib import Path

from report.runner import attempt


def passes(log):
    with Path(log).open("a") as file:
        file.write("ran\n")
    yield {"value": os.environ.get("STEP_VALUE")}


def ends(how):
    yield {"before": 1}
    if how == "raises":
        raise ValueError("no such layout")
    if how == "goes on":
        yield {"first": attempt(lambda: 1 / 0), "second": attempt(lambda: 2)}
    if how == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hangs":
        time.sleep(600)
