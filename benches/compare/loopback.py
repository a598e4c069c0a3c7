"""What the peers need, to run among the ranks of one machine."""

import os


def use_loopback() -> None:
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    # NCCL refuses ranks that share a GPU unless each poses as a host, or it is new enough to be told otherwise.
    if "NCCL_MULTI_RANK_GPU_ENABLE" not in os.environ:
        os.environ["NCCL_HOSTID"] = f"host-{os.environ['RANK']}"
