import pytest
from support import Group

from torch_backend import ranks


@pytest.fixture(scope="package")
def processes():
    """One group serves nearly every test, since importing torch takes seconds."""
    groups = []

    def get():
        if groups and groups[0].broken:
            groups.pop().close()
        if not groups:
            environment = {"GLOO_SOCKET_IFNAME": "lo", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
            groups.append(Group(ranks.SIZE, env=environment, ranksPerPod=2, groupAssignments=ranks.ASSIGNMENTS))
        return groups[0]

    yield get
    for group in groups:
        group.close()


@pytest.fixture
def idle(processes):
    """Ranks with no process group, before the test and after it."""
    group = processes()
    group.run(ranks.stop)
    yield group
    if not group.broken:
        group.run(ranks.stop)


@pytest.fixture
def job(processes, tmp_path):
    """Runs a function of torch's rank, with "crossdock" as the default backend. Results are in torch's order."""
    group, store = processes(), tmp_path / "store"

    def run(function):
        results = group.run(lambda: ranks.call(function, store))
        return [results[ranks.TORCH_RANKS.index(rank)] for rank in range(ranks.SIZE)]

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
