"""Plays the fault named on the command line, and prints the exception that follows."""

import os
import signal
import sys
import threading

import numpy as np

import popdist

ME = popdist.getInstanceIndex()


def mismatch():
    popdist.all_reduce(np.zeros(1 + ME))


def wait():
    if ME == 1:
        sys.stdin.read()
    threading.Timer(0.5, print, ["another thread ran"]).start()
    popdist.barrier()


def fork():
    if ME == 1:
        sys.stdin.read()
    popdist.barrier()


def fail():
    popdist.all_reduce(np.array(1 / (ME - 1)))


sys.stdout.reconfigure(line_buffering=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
popdist.barrier()
if sys.argv[1] == "fork" and ME == 1 and os.fork() == 0:
    # The child lives until the test closes this.
    sys.stdin.read()
    os._exit(0)
print("ready")
try:
    {"mismatch": mismatch, "wait": wait, "fork": fork, "raise": fail}[sys.argv[1]]()
except (popdist.Error, KeyboardInterrupt) as error:
    print(f"{type(error).__name__}: {error}")
