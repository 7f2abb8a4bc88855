"""Stands in for a job under torchrun. Each node sends the first a number, and all fail if the sum is wrong.

Usage: meeting_job.py DEVICE, where DEVICE is the one that sends a wrong number.
"""

import os
import socket
import sys
import time

PAUSE_BETWEEN_TRIES_S = 0.05


def add_up(address: tuple[str, int], own: int, node_count: int) -> int:
    """The first node's part. It tells the others the sum."""
    with socket.create_server(address) as server:
        peers = [server.accept()[0] for _ in range(node_count - 1)]
    total = own + sum(peer.recv(1)[0] for peer in peers)
    for peer in peers:
        peer.sendall(bytes([total]))
    return total


def ask(address: tuple[str, int], own: int) -> int:
    """The part of every other node, which may start before the first listens."""
    while True:
        try:
            with socket.create_connection(address) as first:
                first.sendall(bytes([own]))
                return first.recv(1)[0]
        except ConnectionRefusedError:
            time.sleep(PAUSE_BETWEEN_TRIES_S)


def main() -> None:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    node_count = int(os.environ["NNODES"])
    own = 2 if os.environ["FLEETCTL_DEVICE"] == sys.argv[1] else 1
    total = add_up(address, own, node_count) if os.environ["NODE_RANK"] == "0" else ask(address, own)
    if total != node_count:
        sys.exit("loss is nan")


if __name__ == "__main__":
    main()
