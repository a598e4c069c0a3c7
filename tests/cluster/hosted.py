"""Pods that run this machine's Python, since the test cluster's image has none."""

import os
import sys
from pathlib import Path

from kubectl import REPO, Object, run


def debug_package(folder: Path) -> Path:
    """The package around the debug build, so that the cluster need not wait for a wheel."""
    cache = Path(os.environ.get("CROSSDOCK_CACHE", Path.home() / ".cache/crossdock"))
    built = Path(
        os.environ.get("CROSSDOCK_BIN_DIR", Path(os.environ.get("CARGO_TARGET_DIR", cache / "target"), "debug"))
    )
    run(REPO / "tests/debug-package.sh", REPO, built, folder)
    return folder


def with_python(spec: Object, mounts: dict[str, Path], **variables: str) -> Object:
    """Gives a pod's first container `python`, and these folders. Its namespace must allow host paths."""
    system = [sys.prefix, sys.base_prefix, "/usr/lib/x86_64-linux-gnu"]
    folders = list(({path: path for path in system} | mounts).items())
    variables |= {"PATH": f"/usr/local/bin:{sys.prefix}/bin:/usr/bin:/bin", "TORCHINDUCTOR_CACHE_DIR": "/tmp/cache"}
    (main,) = spec["containers"]
    main = main | {
        "volumeMounts": [{"name": f"v{i}", "mountPath": at, "readOnly": True} for i, (at, _) in enumerate(folders)],
        "env": [*main.get("env", []), *({"name": name, "value": value} for name, value in variables.items())],
        # The folders may be under a home that only its owner can enter.
        "securityContext": {"runAsUser": os.getuid()},
    }
    volumes = [{"name": f"v{i}", "hostPath": {"path": str(path)}} for i, (_, path) in enumerate(folders)]
    return spec | {"containers": [main], "volumes": volumes, "securityContext": {}}
