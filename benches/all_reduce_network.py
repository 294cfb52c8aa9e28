"""Times a 64 MiB all-reduce, plain and encrypted: between 4 network namespaces on links shaped to
1 Gbit/s, and on loopback. It fails if encryption keeps under 90% of the speed on those links.

sudo python3 benches/all_reduce_network.py     (needs iproute2)
"""

import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import harness

HOSTS, BYTES, BITS_PER_SECOND = 4, 64 << 20, 10**9


def run(line: str) -> None:
    subprocess.run(line.split(), check=True)


def make_hosts(cleanup: ExitStack) -> list[str]:
    """The switch has a namespace too, so this machine's own network is not touched."""
    switch, *hosts = [f"poprun-bench-{os.getpid()}-{number}" for number in range(HOSTS + 1)]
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
        shape = f"tbf rate {BITS_PER_SECOND}bit burst 256kb latency 20ms"
        run(f"tc -n {host} qdisc add dev wire root {shape}")
    return hosts


def time_all_reduce(binary: Path, hosts: list[str], cleanup: ExitStack, encrypt: str) -> float:
    job = {
        "POPDIST_NUM_INSTANCES": str(HOSTS),
        "POPDIST_RENDEZVOUS": "10.0.0.1:29411",
        "POPDIST_ENCRYPT": encrypt,
        "POPDIST_SECRET": secrets.token_hex(32),
    }
    bench = [str(binary), "bench", "all-reduce", "--json", "--bytes", str(BYTES)]
    instances = []
    for index, host in enumerate(hosts):
        variables = os.environ | job | {"POPDIST_INSTANCE_INDEX": str(index)}
        command = ["ip", "netns", "exec", host, *bench]
        instances.append(subprocess.Popen(command, env=variables, stdout=subprocess.PIPE))
        cleanup.callback(instances[-1].kill)
    outputs = [instance.communicate()[0] for instance in instances]
    return float(json.loads(outputs[0])["seconds"])


def time_on_loopback(size: int, encrypt: str) -> float:
    launch = [str(harness.binary()), "-n", "2", "--transport", "tcp", "--encrypt", encrypt]
    bench = ["bench", "all-reduce", "--json", "--bytes", str(size)]
    return float(harness.result([*launch, *bench])["seconds"])


def main() -> None:
    binary, times = harness.binary(), {}
    with ExitStack() as cleanup:
        shaped = partial(time_all_reduce, binary, make_hosts(cleanup), cleanup)
        cases = {
            "4 hosts at 1 Gbit/s, 64 MiB": shaped,
            "2 instances on loopback, 64 MiB": partial(time_on_loopback, BYTES),
            "2 instances on loopback, 8 B": partial(time_on_loopback, 8),
        }
        for name, measure in cases.items():
            times[name] = harness.medians({it: partial(measure, it) for it in ["off", "on"]}, 3)
    rows = [
        [name, f"{it['off'] * 1e3:.4g}", f"{it['on'] * 1e3:.4g}", f"{it['off'] / it['on']:.0%}"]
        for name, it in times.items()
    ]
    harness.print_table(["ms", "plain", "encrypted", "speed kept"], rows)
    plain, encrypted = next(iter(times.values())).values()
    bound = 2 * (HOSTS - 1) / HOSTS * BYTES * 8 / BITS_PER_SECOND
    print(f"The ring's bound on those links is {bound:.3f} s: {bound / encrypted:.1%} encrypted")
    sys.exit("missed: 90% of the plain speed" if plain < 0.9 * encrypted else 0)


if __name__ == "__main__":
    main()
