"""Makes two Ethernet devices, and passes each one's packets to the other after a delay.

    delay_line.py NAME NAME SECONDS

Many kernels have no netem. Unlike a relay of the byte stream, this delays TCP's own windows too.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF = 0x400454CA
IFF_TAP_NO_PI = 0x1002


def make_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TAP_NO_PI))
    return device


def main(first: str, second: str, delay: float) -> None:
    ends = [make_device(first), make_device(second)]
    other = dict(zip(ends, reversed(ends), strict=True))
    flying: deque[tuple[float, int, bytes]] = deque()
    print("ready", flush=True)
    while True:
        patience = max(0, flying[0][0] - time.perf_counter()) if flying else None
        for end in select.select(ends, [], [], patience)[0]:
            # A device that is down, or has nothing more, raises.
            with suppress(OSError):
                for _ in range(16):
                    flying.append((time.perf_counter() + delay, other[end], os.read(end, 1 << 16)))
        while flying and flying[0][0] <= time.perf_counter():
            _, end, packet = flying.popleft()
            with suppress(OSError):
                os.write(end, packet)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]))
