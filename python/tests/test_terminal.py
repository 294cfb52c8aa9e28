"""Jobs on a terminal: debuggers on any instance, colours and sizes."""

import sys
import termios
import time
from contextlib import contextmanager

import pexpect
import pytest
from support import launcher

ELSEWHERE = ["--host", "a,b", "--rsh", """sh -c 'exec sh -c "$2"' rsh"""]


@contextmanager
def on_terminal(script, *options):
    words = [str(it) for it in [*launcher(2), *options, sys.executable, "-c", script]]
    size = (30, 100)
    with pexpect.spawn(words[0], words[1:], cwd="/", timeout=60, dimensions=size) as job:
        yield job
        job.expect(pexpect.EOF)
    assert job.exitstatus == 0, job.before


def ask(job, expression, answer):
    job.expect_exact("(Pdb) ")
    job.sendline(f"p {expression}")
    job.expect_exact(answer)


@pytest.mark.parametrize("options", [[], ELSEWHERE])
@pytest.mark.parametrize("instance", [0, 1])
def test_a_breakpoint_holds_the_timeouts(instance, options):
    script = f"""import popdist
popdist.barrier()
if popdist.getInstanceIndex() == {instance}:
    breakpoint()
popdist.barrier()"""
    with on_terminal(script, "--collective-timeout", 3, "--output-timeout", 4, *options) as job:
        ask(job, "popdist.getInstanceIndex() + 700", f"70{instance}")
        time.sleep(5)
        job.sendline("continue")


def test_two_debuggers_take_turns():
    with on_terminal("import os; rank = int(os.environ['RANK']); breakpoint(); pass") as job:
        job.expect_exact("(Pdb) ")
        job.expect_exact("(Pdb) ")
        for _ in range(2):
            time.sleep(1)
            job.sendline("print(rank + 700); import os; os._exit(0)")
            job.expect("70[01]")


@pytest.mark.parametrize("backend", ["gloo", "popdist"])
def test_pytorchs_breakpoint(backend):
    script = f"""import popdist.torch, torch.distributed as dist
dist.init_process_group("{backend}")
dist.breakpoint(rank=1)
dist.destroy_process_group()"""
    with on_terminal(script) as job:
        ask(job, "__import__('os').environ['RANK'] * 3", "'111'")
        job.sendline("continue")


@pytest.mark.parametrize("options", [[], ELSEWHERE])
def test_only_instance_0_has_input_of_its_own(options):
    with on_terminal("import sys; print(repr(sys.stdin.readline()))", *options) as job:
        job.expect_exact("[1] ''")
        job.sendline("typed")
        job.expect_exact("[0] 'typed\\n'")


def test_instances_see_the_terminal_and_its_size_beside_their_tags():
    script = """import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
print(sys.stdout.isatty(), *os.get_terminal_size(2))
signal.sigwait([signal.SIGWINCH])
print(*os.get_terminal_size(1))"""
    with on_terminal(script) as job:
        for _ in range(2):
            job.expect_exact("] True 96 30\r\n")
        job.setwinsize(20, 64)
        for _ in range(2):
            job.expect_exact("] 60 20\r\n")


def test_progress_bars_share_a_line():
    script = """import popdist, sys, time
for step in range(4):
    if step % 2 == popdist.getInstanceIndex():
        sys.stderr.write(f"\\r{step}/4")
    popdist.barrier()"""
    with on_terminal(script) as job:
        pass
    assert job.before.count(b"/4") == 4 and job.before.count(b"\n") == 1


def test_the_terminal_is_restored_after_a_program_that_left_it_raw():
    with on_terminal("import os, tty; os.environ['RANK'] == '0' and tty.setraw(0)") as job:
        job.expect(pexpect.EOF)
        assert termios.tcgetattr(job.child_fd)[3] & termios.ICANON
