"""The tables of docs/performance.md: who is measured on what, and on which kind of machine."""

from all_to_all import (
    COPY,
    ENCRYPTED,
    EXPANDABLE,
    GLOO,
    MIXED,
    MPI,
    MPI_COUNTS,
    MPI_REFUSED,
    NCCL,
    NCCL_COUNTS,
    NCCL_SHARING,
    PLAIN,
    PLAIN_ALONE,
    PLAIN_REFUSED,
    PLAIN_REFUSED_ALONE,
    POOL,
    PYTHON,
    PYTHON_PLAIN,
    TORCH,
    Growth,
    Race,
)
from calls import ABORTABLE, EMPTY, OPEN_MPI, RUST, Calls
from cases import cases
from experts_suite import Experts
from scenarios import Row, Scenario

Suite = Race | Growth | Calls | Scenario | Experts

HOST = [POOL, MIXED, PLAIN, PYTHON, MPI, MPI_COUNTS, GLOO, COPY]
PLAIN_WAYS = [PLAIN, PLAIN_ALONE, MPI, PLAIN_REFUSED, PLAIN_REFUSED_ALONE, MPI_REFUSED, POOL]
ON_ONE_GPU = [POOL, MIXED, PLAIN, PYTHON, TORCH, EXPANDABLE, MPI, NCCL_SHARING, GLOO, COPY]
SIZES = cases("256,4Ki,64Ki,1Mi,16Mi,256Mi")
FEW = "4Ki,1Mi,16Mi"
SHAPES = [*cases(FEW, "uneven"), *cases(FEW, "skewed"), *cases(FEW, touch=True)]
GPU_SIZES = cases("256,4Ki,1Mi,4Mi,64Mi,256Mi")
GPU_SHAPES = [*cases("1Mi", "uneven"), *cases("1Mi", "skewed"), *cases("4Ki,1Mi,64Mi", touch=True)]
THREE = cases("4Ki,1Mi,32Mi")
UNROOTED = ["all_to_all", "all_reduce", "all_gather", "reduce_scatter"]
COLLECTIVES = [*UNROOTED, "broadcast", "reduce", "gather", "scatter", "barrier"]
ON_NCCL = ["round_trip", "counts_first", *UNROOTED, "broadcast"]
ON_TORCH, NATIVE = "torch_rank.py", "native_rank.py"
BACKENDS = [(TORCH, "crossdock"), (GLOO, "gloo")]
PATHS = [("shared memory", "shm"), ("TCP", "tcp")]

TWO_CORES: dict[str, Suite] = {
    "shm-2": Race("shm", 2, HOST, [SIZES, SHAPES]),
    "tcp-2": Race("tcp", 2, [MIXED, PLAIN, PYTHON, MPI, GLOO], [[*SIZES, *cases("1Mi,16Mi", touch=True)]]),
    "encrypted": Race("tcp", 2, [MIXED, ENCRYPTED], [cases(FEW)]),
    "crowded": Race("shm", 8, [MIXED, PLAIN, PYTHON, MPI, GLOO], [cases("4Ki,1Mi")]),
    "growth": Growth(
        [(path, 2, size) for path in ("shm", "tcp") for size in ("64Mi", "640Mi")]
        + [("shm", ranks, "16Mi") for ranks in (2, 4, 8, 16, 32, 64)]
    ),
    "messages": Calls("shm", 2, [TORCH, GLOO, RUST, OPEN_MPI], ["round_trip"], THREE),
    "async": Scenario(ON_TORCH, 2, [Row(name, "shm", "asynchronous", backend) for name, backend in BACKENDS]),
    "subgroups": Scenario(ON_TORCH, 3, [Row(name, "shm", "subgroups", backend) for name, backend in BACKENDS]),
    "receives": Scenario(ON_TORCH, 2, [Row(name, "shm", "receives", backend) for name, backend in BACKENDS]),
    "links": Scenario(NATIVE, 32, [Row(f"Crossdock, {name}", path, "links") for name, path in PATHS]),
    "pods": Scenario(
        NATIVE,
        16,
        [
            Row(f"Crossdock, `{call}`, {case.label}", "shm", "traffic", call, case.bytes)
            for call, sizes in [("all_to_all", "256,4Ki"), ("all_reduce", "4Ki,4Mi"), ("broadcast", "4Mi")]
            for case in cases(sizes)
        ],
        ranks_per_node=4,
    ),
    "rejoin": Scenario(
        NATIVE,
        64,
        [
            Row(f"Crossdock, {name}, {case.label}", path, "rejoin", case.bytes)
            for name, path in PATHS
            for case in cases("4Ki,4Mi")
        ],
    ),
    "close": Scenario(NATIVE, 16, [Row(f"Crossdock, {name}", path, "close") for name, path in PATHS]),
}
ANY_CORES: dict[str, Suite] = {
    "collectives": Calls("shm", 8, [TORCH, RUST, EMPTY, GLOO, OPEN_MPI], COLLECTIVES, THREE),
    "experts": Experts(["cpu", "rows"]),
}
MANY_CORES: dict[str, Suite] = {
    "shm-4": Race("shm", 4, HOST, [SIZES, SHAPES]),
    "shm-8": Race("shm", 8, HOST, [SIZES, SHAPES]),
    "plain-8": Race("shm", 8, PLAIN_WAYS, [[*cases("1Mi,16Mi,32Mi"), *cases("1Mi,16Mi", touch=True)]]),
    "tcp-delay": Race("tcp", 2, [PLAIN, TORCH, MPI, GLOO], [cases("4Ki,64Ki,1Mi,4Mi,16Mi,64Mi")], delay=100),
}
GPU: dict[str, Suite] = {
    "one-gpu": Race("cuda", 4, ON_ONE_GPU, [GPU_SIZES, GPU_SHAPES]),
    "nccl": Race("nccl", 2, [PYTHON_PLAIN, NCCL, PYTHON, NCCL_COUNTS], [cases("256,4Ki,1Mi,16Mi,64Mi")]),
    "nccl-calls": Calls("nccl", 2, [TORCH, NCCL, ABORTABLE], ON_NCCL, THREE),
    "gpu-tcp": Race("cuda-tcp", 2, [PYTHON, GLOO], [cases("1Mi,64Mi")]),
    "experts-gpu": Experts(["gpu"]),
    "experts-graph": Experts(["graph"]),
}
SUITES = TWO_CORES | ANY_CORES | MANY_CORES | GPU
