"""Private namespaces, and partitions inside them."""

import os
import shutil
import subprocess
from collections.abc import Iterable

NFT = shutil.which("nft", path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin")
IP = shutil.which("ip", path=os.environ.get("PATH", "") + ":/usr/sbin:/sbin")
# When the first process in these ends, the kernel ends the others and drops the rules.
UNSHARE = ["unshare", *["--map-root-user"] * (os.geteuid() != 0), "--net", "--pid", "--mount-proc", "--kill-child"]


def obstacle() -> str | None:
    if not (NFT and IP and shutil.which("unshare")):
        return "the chaos tests need nftables, iproute2 and util-linux"
    if subprocess.run([*UNSHARE, NFT, "add table ip chaos"], capture_output=True).returncode:
        return "the chaos tests need the right to make namespaces and use nftables in them"
    return None


def namespace() -> str:
    return os.readlink("/proc/self/ns/net")


class Network:
    def __init__(self, outer: str) -> None:
        if namespace() == outer or os.getpid() != 1:
            raise RuntimeError("faults are made only in namespaces of their own")
        subprocess.run([str(IP), "link", "set", "lo", "up"], check=True)
        # Dropped on the way in, so that the sender sees silence and not an error.
        self._nft("add table ip chaos; add chain ip chaos cut { type filter hook input priority 0; }")

    def _nft(self, commands: str) -> None:
        subprocess.run([str(NFT), commands], check=True)

    def cut(self, ports: Iterable[int], closed_to_newcomers: int) -> None:
        """Drops all that comes from or goes to `ports`, and new connections to one more port."""
        listed = ", ".join(map(str, set(ports)))
        matches = [f"tcp {end} {{ {listed} }}" for end in ("sport", "dport") if listed]
        matches.append(f"tcp dport {closed_to_newcomers} tcp flags syn")
        self._nft("; ".join(f"add rule ip chaos cut {match} drop" for match in matches))

    def heal(self) -> None:
        self._nft("flush chain ip chaos cut")
