"""A child process: it opens the GPU, and then takes cases from its parent until one fails."""

import ctypes
import resource
import signal
from multiprocessing.connection import Connection

from gemmsmith import _native
from gemmsmith._cli.verify.outputs import Wrong
from gemmsmith._cli.verify.trials import Outcome

READY = None
"""Its first message. Each later one is a plan that is about to run, or an `Outcome`."""
_PR_SET_PDEATHSIG = 1


def serve(descriptor: int, gpu: int | None) -> None:
    # A parent that is killed must not leave a hung kernel behind, nor a crash a core file.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(descriptor)
    try:
        _native.Buffer.empty([1], "int8", gpu)
        parent.send(READY)
        while True:
            trial, case = parent.recv()
            parent.send(trial(case, gpu, parent.send))
    except EOFError:
        return
    except Wrong as error:
        parent.send(Outcome(f"wrong: {error}"))
    except Exception as error:  # A fault of the GPU is one of these.
        parent.send(Outcome(f"error: {str(error) or type(error).__name__}"))
