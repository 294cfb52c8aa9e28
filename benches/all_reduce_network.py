"""Times a 64 MiB all-reduce between 4 network namespaces on links shaped to 1 Gbit/s.

sudo python3 benches/all_reduce_network.py     (needs iproute2)
"""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack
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


def time_all_reduce(binary: Path, hosts: list[str], cleanup: ExitStack) -> float:
    job = {
        "POPDIST_NUM_INSTANCES": str(HOSTS),
        "POPDIST_RENDEZVOUS": "10.0.0.1:29411",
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


def main() -> None:
    binary = harness.binary()
    with ExitStack() as cleanup:
        seconds = time_all_reduce(binary, make_hosts(cleanup), cleanup)
    bound = 2 * (HOSTS - 1) / HOSTS * BYTES * 8 / BITS_PER_SECOND
    print(f"{seconds:.3f} s against the ring's bound of {bound:.3f} s: {bound / seconds:.1%}")


if __name__ == "__main__":
    main()
