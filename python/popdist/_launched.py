"""One instance of `popdist.launch`. Its arguments are the call's file and the outcomes' file."""

import fcntl
import os
import pickle
import sys
import traceback
from contextlib import suppress

import cloudpickle


def leave(failure: str | None, pickled: bytes) -> None:
    instance = int(os.environ.get("POPDIST_REPLACES") or os.environ["POPDIST_INSTANCE_INDEX"])
    with open(OUTCOMES, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        pickle.dump((instance, failure, pickled), file)


if __name__ == "__main__":
    CALL, OUTCOMES = sys.argv[1:]
    del sys.argv[1:]
    try:
        with open(CALL, "rb") as call:
            sys.path[:] = pickle.load(call)
            function, args = pickle.load(call)
        leave(None, cloudpickle.dumps(function(*args)))
    except Exception as error:
        exception = b""
        with suppress(Exception):
            exception = cloudpickle.dumps(error)
        leave(traceback.format_exc(), exception)
        raise
