"""Times a 64 MiB all-reduce, plain and encrypted: between 4 network namespaces on links shaped to
1 Gbit/s, and on loopback. It fails if encryption keeps under 90% of the speed on those links.

sudo python3 benches/all_reduce_network.py     (needs iproute2)
"""

import sys
from contextlib import ExitStack
from functools import partial

import harness
import namespaces

HOSTS, BYTES, BITS_PER_SECOND = 4, 64 << 20, 10**9


def time_all_reduce(hosts: list[str], encrypt: str) -> float:
    bench: harness.Command = [harness.binary(), "bench", "all-reduce", "--json", "--bytes", BYTES]
    return float(namespaces.result(hosts, [bench] * HOSTS, {"POPDIST_ENCRYPT": encrypt})["seconds"])


def time_on_loopback(size: int, encrypt: str) -> float:
    launch = [str(harness.binary()), "-n", "2", "--transport", "tcp", "--encrypt", encrypt]
    bench = ["bench", "all-reduce", "--json", "--bytes", str(size)]
    return float(harness.result([*launch, *bench])["seconds"])


def main() -> None:
    times = {}
    with ExitStack() as cleanup:
        hosts = namespaces.make_hosts(cleanup, HOSTS)
        namespaces.shape(hosts, BITS_PER_SECOND, burst_kib=256)
        cases = {
            "4 hosts at 1 Gbit/s, 64 MiB": partial(time_all_reduce, hosts),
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
