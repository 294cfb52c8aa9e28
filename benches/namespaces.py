"""Hosts for a benchmark: network namespaces on links that can be shaped. They need root."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack

from harness import Command, Json


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def make_hosts(cleanup: ExitStack, count: int) -> list[str]:
    """The switch has a namespace too, so this machine's own network is not touched."""
    switch, *hosts = [f"poprun-bench-{os.getpid()}-{number}" for number in range(count + 1)]
    for name in switch, *hosts:
        run(f"ip netns add {name}")
        cleanup.callback(run, f"ip netns delete {name}")
    run(f"ip -n {switch} link add switch up type bridge")
    for index, host in enumerate(hosts):
        run(f"ip -n {host} link add wire type veth peer name port{index} netns {switch}")
        run(f"ip -n {switch} link set port{index} master switch up")
        run(f"ip -n {host} address add 10.0.0.{index + 1}/24 dev wire")
        run(f"ip -n {host} link set wire up")
        run(f"ip -n {host} link set lo up")
    return hosts


def shape(hosts: list[str], bits_per_second: float, burst_kib: int) -> None:
    rule = f"tbf rate {bits_per_second:.0f}bit burst {burst_kib}kb latency 20ms"
    for host in hosts:
        run(f"tc -n {host} qdisc replace dev wire root {rule}")


def result(hosts: list[str], commands: list[Command], variables: Mapping[str, str]) -> Json:
    """Runs one job with an instance on each host, and gives the first one's last line."""
    job = {
        "POPDIST_NUM_INSTANCES": str(len(hosts)),
        "POPDIST_RENDEZVOUS": "10.0.0.1:29411",
        "POPDIST_SECRET": secrets.token_hex(32),
        **variables,
    }
    with ExitStack() as cleanup:
        instances, notes = [], cleanup.enter_context(tempfile.TemporaryFile())
        for index, (host, command) in enumerate(zip(hosts, commands, strict=True)):
            own = os.environ | job | {"POPDIST_INSTANCE_INDEX": str(index)}
            words = ["ip", "netns", "exec", host, *map(str, command)]
            instances.append(subprocess.Popen(words, env=own, stdout=subprocess.PIPE, stderr=notes))
            cleanup.callback(instances[-1].kill)
        outputs = [instance.communicate()[0] for instance in instances]
        if any(instance.returncode for instance in instances):
            notes.seek(0)
            sys.exit(notes.read().decode())
    return dict(json.loads(outputs[0].splitlines()[-1]))
