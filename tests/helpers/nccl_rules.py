"""NCCL's rules, held on a CPU: a recorder of one rank's calls, and a replay of all ranks with no buffering."""

from collections import Counter, deque
from types import SimpleNamespace

import torch.distributed as real


class Recorder:
    """Stands in for torch.distributed. With `live`, each call also goes to the real process group."""

    ReduceOp, isend, irecv = real.ReduceOp, "send", "receive"

    def __init__(self, rank, size, live=False):
        self.rank, self.size, self.live = rank, size, live
        self.calls = []
        self.in_flight = 0

    def __getattr__(self, name):
        assert name.startswith(("get_", "is_")), f"the recorder does not know {name}"
        return getattr(real, name)

    def P2POp(self, kind, tensor, peer):
        return kind, tensor, peer

    def batch_isend_irecv(self, operations):
        assert operations, "an empty batch raises under NCCL"
        assert any(kind == "all_reduce" and len(members) == self.size for kind, members, _ in self.calls), (
            "a collective of all ranks must come before the first batch"
        )
        assert all(peer != self.rank for _, _, peer in operations), "a rank sends to itself"
        self._note("batch", (), [(kind, peer, self._form(tensor)) for kind, tensor, peer in operations])
        functions = {"send": real.isend, "receive": real.irecv}
        handles = []
        if self.live:
            handles = real.batch_isend_irecv([real.P2POp(functions[k], t, peer) for k, t, peer in operations])
        return [self._handle(handles)]  # one for the whole batch, as NCCL gives

    def all_reduce(self, tensor, op=real.ReduceOp.SUM, group=None, async_op=False):
        assert op in (real.ReduceOp.SUM, real.ReduceOp.MAX)
        self._note("all_reduce", group.members if group else None, (str(op), self._form(tensor)))
        return self._collective(async_op, real.all_reduce, tensor, op, group and group.real)

    def broadcast(self, tensor, source, async_op=False):
        self._note("broadcast", None, (source, self._form(tensor)))
        return self._collective(async_op, real.broadcast, tensor, source)

    def all_gather(self, tensors, tensor, async_op=False):
        assert {self._form(other) for other in tensors} == {self._form(tensor)}
        self._note("all_gather", None, self._form(tensor))
        return self._collective(async_op, real.all_gather, tensors, tensor)

    def _collective(self, async_op, function, *arguments):
        assert async_op, "a plain call only orders streams, so reading its result can hang"
        return self._handle([function(*arguments, async_op=True)] if self.live else [])

    def new_group(self, ranks, timeout=None):
        assert timeout is not None, "a group does not inherit the timeout"
        self._note("new_group", None, tuple(ranks))
        return SimpleNamespace(
            members=tuple(ranks), real=real.new_group(ranks, timeout) if self.live else None
        )

    def finish(self):
        assert not self.in_flight, "a transfer was never waited for"
        return self.calls

    def _note(self, kind, members, what):
        assert not self.in_flight, "two operations are in flight, and may run in either order"
        members = tuple(range(self.size)) if members is None else members
        assert kind == "batch" or self.rank in members, "a rank calls a group that it is not in"
        self.calls.append((kind, members, what))

    @staticmethod
    def _form(tensor):
        assert tensor.is_contiguous() and tensor.numel(), "a tensor on the wire is empty or not contiguous"
        return tensor.numel(), str(tensor.dtype)

    def _handle(self, handles):
        self.in_flight += 1
        waits = []

        def wait():
            assert not waits, "a handle is waited for twice"
            waits.append([handle.wait() for handle in handles])
            self.in_flight -= 1

        return SimpleNamespace(wait=wait)


def replay(calls_by_rank):
    """Run all ranks' calls, each blocking until its partners make theirs. Returns a count of them by kind."""
    queues = [  # calls that have travelled as JSON have lists for tuples
        deque((k, tuple(m), list(map(tuple, w)) if k == "batch" else w) for k, m, w in calls)
        for calls in calls_by_rank
    ]
    while any(queues):
        progress = [_advance(rank, queues) for rank in range(len(queues))]
        assert any(progress), (
            f"deadlock, with the ranks at {[queue[0] if queue else None for queue in queues]}"
        )
    return Counter(kind for calls in calls_by_rank for kind, _, _ in calls)


def _advance(rank, queues):
    if not queues[rank]:
        return False
    kind, members, what = queues[rank][0]
    if kind != "batch":
        if any(not queues[member] or queues[member][0][:2] != (kind, members) for member in members):
            return False
        theirs = [queues[member].popleft()[2] for member in members]
        assert all(other == what for other in theirs), f"a {kind} differs between ranks: {theirs}"
        return True
    if not what:
        queues[rank].popleft()
        return True
    # There are no tags: the first send to a peer meets that peer's first receive from us.
    for send in (operation for operation in what if operation[0] == "send"):
        peer = send[1]
        waiting = queues[peer][0][2] if queues[peer] and queues[peer][0][0] == "batch" else []
        receive = next((operation for operation in waiting if operation[:2] == ("receive", rank)), None)
        if receive:
            assert send[2] == receive[2], f"rank {rank} sends {send[2]}, and rank {peer} expects {receive[2]}"
            what.remove(send)
            waiting.remove(receive)
            return True
    return False
