"""The process that `launch` starts for each rank. It reads the job's settings from its standard input."""

import gc
import os
import pickle
import signal
import sys
import threading

from fp8lightning.app.errors import exit_on_user_error


def main() -> None:
    settings = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher passes Ctrl-C on as SIGTERM
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # and submitit's warning of the time limit too
    # The libraries' millions of objects live for ever. Keeping the collector off them saves seconds on
    # import, and pauses in training. So the import has to happen exactly here.
    gc.disable()
    from fp8lightning.app.job import train

    gc.freeze()
    gc.enable()
    try:
        with exit_on_user_error():
            train(settings)
    finally:
        gc.unfreeze()  # or Triton reports leaks on exit


def _die_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes
    os._exit(1)


if __name__ == "__main__":
    main()
