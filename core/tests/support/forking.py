"""Children of the test's own process, which share its objects and can be killed for real."""

import multiprocessing
import os
import signal
import traceback
import warnings

fork = multiprocessing.get_context("fork")


def exit_code(child):
    """Of a child from the `spawn` fixture."""
    child.join(120)
    return child.exitcode


def until_killed(work):
    """Call `work` in a child, which must end by SIGKILL."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == -signal.SIGKILL, f"The child was not killed, and ended with {code}."
