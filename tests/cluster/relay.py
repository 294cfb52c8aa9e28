"""Stands in the wire of one host of the tests' own network, and passes its frames on.

Usage: relay.py PORT OTHER_PORT RECORD [NUMBER]
It appends every frame to the file RECORD, and flips a byte in the large frame of that NUMBER.
"""

import select
import socket
import sys

# With this header, a frame keeps its right to be large and to have no checksum yet.
SOL_PACKET, PACKET_VNET_HDR, PACKET_IGNORE_OUTGOING, ETH_P_ALL = 263, 15, 23, 3


def tap(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
    port.bind((name, ETH_P_ALL))
    return port


ports = [tap(name) for name in sys.argv[1:3]]
large_frames, victim = 0, int(sys.argv[4]) if sys.argv[4:] else None
print("ready", flush=True)
with open(sys.argv[3], "wb", buffering=0) as record:
    while True:
        for port in select.select(ports, [], [])[0]:
            frame = bytearray(port.recv(1 << 20))
            if len(frame) > 1400:
                large_frames += 1
                frame[-100] ^= 0x40 * (large_frames == victim)
            record.write(frame)
            ports[1 - ports.index(port)].send(frame)
