"""Keeps torch's store on loopback. Left alone, it listens on every address. As a program, it is torchrun."""

import contextlib
import socket
import sys

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def store(host_name, port, world_size=None, is_master=False, *more, **named):
    if is_master:
        # If the port is taken, it is by this process's own server, which torch shares.
        with contextlib.suppress(OSError):
            named["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
    return dist.TCPStore(host_name, port, world_size, is_master, *more, **named)


def confine():
    sys.modules["torch.distributed.rendezvous"].TCPStore = static_tcp_rendezvous.TCPStore = store


if __name__ == "__main__":
    from torch.distributed.run import main

    confine()
    main()
