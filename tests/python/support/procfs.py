"""What /proc says of processes and their TCP sockets."""

import os
from pathlib import Path
from typing import NamedTuple


class Socket(NamedTuple):
    # In hex, as the kernel writes it.
    address: str
    port: int
    remote_port: int
    is_listening: bool
    inode: str
    # A listener's counts connections.
    queue: int


def state(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def tcp_sockets():
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    number = lambda field: int(field.split(":")[1], 16)
    return [
        Socket(row[1].split(":")[0], number(row[1]), number(row[2]), row[3] == "0A", row[9], number(row[4]))
        for row in rows
    ]


def listeners(*pids):
    own = {os.readlink(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    return [socket for socket in tcp_sockets() if socket.is_listening and f"socket:[{socket.inode}]" in own]


def peer_port(group, pod):
    """In a group with one rank to a pod."""
    url = group.metrics_url(pod)
    (port,) = {socket.port for socket in listeners(group.agent_pid(pod)) if f":{socket.port}/" not in url}
    return port
