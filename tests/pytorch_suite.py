"""Runs the installed PyTorch's own `distributed_test.py` on Gloo, and on our backend in its place.

Usage: python tests/pytorch_suite.py [--ranks 3] [--verdicts FILE] [NAME...]
It needs PyTorch, expecttest and this package. It fails if a test passes on Gloo alone, unless it is
listed here. `--verdicts` keeps Gloo's results for the next run.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

# These check Gloo's own name or wording.
EXCEPTIONS = {"test_ddp_logging_data_cpu": "the name in DDP's logging data"}


def load_suite(ranks, folder):
    # PyTorch's file reads these as it is imported.
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(ranks), TEMP_DIR=folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.environ.setdefault("DISTRIBUTED_TESTS_DEFAULT_TIMEOUT", "60")
    import popdist.torch  # noqa: F401
    import torch._dynamo
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # Forking spares each rank of each test the seconds that the imports take.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, *arguments):
            is_ours = type(torch.distributed.group.WORLD).__module__.startswith("popdist")
            assert is_ours == (os.environ["POPDIST_REPLACE_GLOO"] == "1")
            super().run_test(*arguments)

    return Suite


def verdict(suite, name, *, is_ours):
    os.environ["POPDIST_REPLACE_GLOO"] = str(int(is_ours))
    result = unittest.TestResult()
    suite(name).run(result)
    if problems := result.errors + result.failures:
        print(f"{name} fails on {'popdist' if is_ours else 'Gloo'}:\n{problems[0][1]}", flush=True)
    return "failed" if problems else "skipped" if result.skipped else "passed"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--verdicts", type=Path)
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        suite = load_suite(options.ranks, folder)
        suite.setUpClass()
        names = options.names or unittest.defaultTestLoader.getTestCaseNames(suite)
        is_known = options.verdicts and options.verdicts.exists()
        on_gloo = json.loads(options.verdicts.read_text()) if is_known else {}
        on_gloo |= {it: verdict(suite, it, is_ours=False) for it in names if it not in on_gloo}
        if options.verdicts:
            options.verdicts.write_text(json.dumps(on_gloo))
        passing = [it for it in names if on_gloo[it] == "passed"]
        failing = [it for it in passing if verdict(suite, it, is_ours=True) != "passed"]
    print(
        f"of {len(names)} tests, Gloo passes {len(passing)}, and we {len(passing) - len(failing)}"
    )
    for name in failing:
        print(f"{name}: {EXCEPTIONS.get(name, 'FAILED')}")
    sys.exit(not passing or not set(failing) <= EXCEPTIONS.keys())


if __name__ == "__main__":
    main()
