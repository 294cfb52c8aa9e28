"""Runs a function as a job, from a script or a notebook."""

import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar

from popdist._errors import ConfigError, JobFailed, UsageError

T = TypeVar("T")
BAD_OPTIONS = 2
REPORT_START = re.compile(r"poprun-rs: (instance|host) .* failed|error: ")
BLAMED = re.compile(r"instance (\d+) \(host ")


class RemoteTraceback(Exception):
    """The cause of an exception that an instance raised: its traceback there."""


def launch(
    function: Callable[..., T],
    *args: Any,
    num_instances: int = 1,
    num_replicas: int | None = None,
    threads: int | None = None,
    max_restarts: int = 0,
) -> list[T]:
    """Calls `function(*args)` in each of `num_instances` new processes on this host.

    Returns their values in the order of the instances. The first failure is raised here, with its
    traceback as the cause. The other keywords are the launcher's options of the same names.
    """
    import cloudpickle

    options = {
        "num-instances": num_instances,
        "num-replicas": num_replicas,
        "threads": threads,
        "max-restarts": max_restarts,
    }
    words = [f"--{name}={it}" for name, it in options.items() if it is not None]
    with ExitStack() as stack:
        # Files with no name cannot be left behind.
        call = stack.enter_context(tempfile.TemporaryFile())
        outcomes = stack.enter_context(tempfile.TemporaryFile())
        pickle.dump(sys.path, call)
        try:
            cloudpickle.dump((function, args), call)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"the function, its arguments or a global that it uses cannot be sent to another "
                f"process ({error}): create that object inside the function"
            ) from error
        call.flush()
        paths = [f"/proc/{os.getpid()}/fd/{it.fileno()}" for it in (call, outcomes)]
        instance = [sys.executable, "-m", "popdist._launched", *paths]
        status, report = _run([_launcher(), *words, "--", *instance])
        latest = _read_outcomes(outcomes)
    if status != 0:
        raise _failure(status, report, latest)
    returned = {it: pickled for it, (traceback, pickled) in latest.items() if traceback is None}
    # A job that heals may end while an instance is being replaced.
    missing = [it for it in range(num_instances) if it not in returned]
    if missing and not (max_restarts and returned):
        raise JobFailed(f"instance {missing[0]} exited without returning a value", missing[0])
    return [pickle.loads(returned[it]) for it in sorted(returned)]


def _launcher() -> str:
    """The binary that was installed with this package, even if it is not on the PATH."""
    # It is slow to import, and every instance imports this module.
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("poprun-rs") or ():
            if file.name == "poprun-rs":
                return str(file.locate())
    if found := shutil.which("poprun-rs"):
        return found
    raise ConfigError("poprun-rs is neither part of this installation nor on the PATH")


def _run(command: list[str]) -> tuple[int, str]:
    """Returns the exit status, and the launcher's last report.

    A notebook shows only what goes to `sys.stdout`. The launcher also ends its job when nobody
    reads that pipe, so the job does not outlive a caller that is killed.
    """
    pipe, report = subprocess.PIPE, deque[str](maxlen=500)

    def show_errors(stream: IO[str]) -> None:
        for line in stream:
            sys.stderr.write(line)
            if REPORT_START.match(line):
                report.clear()
            if not line.startswith("["):
                report.append(line)

    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
        errors="replace",
        start_new_session=True,
    ) as job:
        assert job.stdout is not None
        shower = threading.Thread(target=show_errors, args=[job.stderr], daemon=True)
        try:
            shower.start()
            for line in job.stdout:
                sys.stdout.write(line)
            job.wait()
        finally:
            _end(job)
            shower.join()
    return job.returncode, "".join(report).strip()


def _end(job: subprocess.Popen[str]) -> None:
    """After an interruption the instances may save, unless a second one comes."""
    try:
        job.terminate()
        for line in job.stdout or ():
            sys.stdout.write(line)
        job.wait()
    finally:
        job.kill()


Outcomes = dict[int, tuple[str | None, bytes]]
"""Each instance's traceback, if it failed, and its pickled value or exception."""


def _read_outcomes(file: IO[bytes]) -> Outcomes:
    latest: Outcomes = {}
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            instance, traceback, pickled = pickle.load(file)
            latest[instance] = traceback, pickled
    return latest


def _failure(status: int, report: str, latest: Outcomes) -> BaseException:
    """The launcher knows which instance failed first."""
    blamed = BLAMED.search(report)
    if blamed is None and status == BAD_OPTIONS:
        return UsageError(report.removeprefix("error: ").splitlines()[0])
    instance = int(blamed[1]) if blamed else 0
    traceback, pickled = latest.get(instance, (None, b""))
    error: BaseException = JobFailed(report or f"the job ended with status {status}", instance)
    if traceback is not None:
        # Not every exception survives pickling.
        with suppress(Exception):
            error = pickle.loads(pickled)
        error.__cause__ = RemoteTraceback(f"in instance {instance}:\n{traceback}")
    return error
