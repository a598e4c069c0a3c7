"""Rank 1 of test_grpc.py, which has only grpcio and the generated modules."""

import array
import sys

import grpc
import pytest

from crossdock.v1 import agent_pb2 as api
from crossdock.v1 import agent_pb2_grpc, common_pb2

agent = agent_pb2_grpc.AgentStub(grpc.insecure_channel(f"unix:{sys.argv[1]}"))
membership = agent.Join(api.JoinRequest(group_key=7))
joined = next(membership)
assert (joined.rank, joined.size, joined.epoch) == (1, 3, 1)
session = joined.session


def exchange(dtype, shape, data, splits=()):
    first = api.AllToAllRequest(
        session=session, array=api.ArrayType(dtype=dtype, item_size=4, shape=shape), splits=splits
    )
    chunks = [api.AllToAllRequest(data=data[start : start + 2**20]) for start in range(0, len(data), 2**20)]
    replies = list(agent.AllToAll(iter([first, *chunks])))
    return replies[0], array.array("i", b"".join(reply.data for reply in replies))


reply, values = exchange("int32", [4, 700_000], array.array("i", [1] * 2_800_000).tobytes(), [0, 1, 3])
assert list(reply.recv_splits) == [1, 1, 1] and list(reply.array.shape) == [3, 700_000]
assert values.tolist() == [0] * 700_000 + [1] * 700_000 + [2] * 700_000

for dtype, data in [("float32", bytes(24)), ("int32", bytes(23))]:
    with pytest.raises(grpc.RpcError) as caught:
        exchange(dtype, [6], data)
    error = common_pb2.Error.FromString(dict(caught.value.trailing_metadata())["crossdock-error-bin"])
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT and list(error.ranks) == [1]

with pytest.raises(grpc.RpcError, match="held by another"):
    next(agent.Join(api.JoinRequest()))

kind = api.ArrayType(dtype="uint8", item_size=1, shape=[2])
agent.Send(iter([api.SendRequest(session=session, key="ping", step=-2, array=kind, data=b"ab")]))
agent.Send(iter([api.SendRequest(session=session, key="nothing")]))
first, second = (list(agent.Recv(api.RecvRequest(session=session, key="pong"))) for _ in range(2))
assert first[0].array == kind and b"".join(reply.data for reply in first) == b"bc" and not second[0].HasField("array")
assert [rank.state for rank in agent.Status(api.Empty()).ranks] == ["active"] * 3
agent.Barrier(api.BarrierRequest(session=session))
membership.cancel()
