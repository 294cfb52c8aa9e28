"""Arrays that cannot be written to."""

from support import launcher, program, run


def test_the_root_of_a_broadcast_only_reads() -> None:
    assert run(*launcher(3), *program("read_only_root.py")).count("all checks passed") == 3
