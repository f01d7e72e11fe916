"""The ranks of a run, and the few ways in which they communicate. NCCL and Gloo get the very same calls."""

import json
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from dfl_dist.comm.plans import Members
from dfl_dist.comm.waiting import WATCHDOG_GRACE, Transfer, on_the_wire
from dfl_dist.errors import InputError, RunError, report_here


class World:
    """This rank's view of all ranks. With one rank nothing is sent, and no process group is needed."""

    def __init__(
        self,
        device: torch.device,
        rank: int = 0,
        size: int = 1,
        timeout: float = 1800.0,
        siblings: Sequence[int] = (),
        nccl: bool = False,
    ) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.are_sites = (
            False  # whether each rank has its own data and folder, and keeps its errors to itself
        )
        self.launched_ranks = list(range(size))  # the number that each rank has in the process group
        self.groups: dict[Members, Any] = {}
        self.sent_bytes = 0.0  # payload for mixing, since the caller last reset it
        self.broken = False
        self.unusable_gpus: str | None = None  # why torch cannot use this machine's GPUs, with the cure
        self._group_timeout = group_timeout(timeout, nccl)
        self._nccl_timeout = timeout if nccl else None
        self._siblings = siblings  # process ids of the ranks that our launcher started here
        self._communicating = False
        self._shared_error: BaseException | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def site(self) -> "World":
        """The ranks that share this one's data and folder. The first of them writes files and messages."""
        return World(self.device) if self.are_sites else self

    @contextmanager
    def as_sites(self) -> Iterator[None]:
        self.are_sites = True
        try:
            yield
        finally:
            self.are_sites = False
            self.renumber(range(self.size))

    def renumber(self, launched_ranks: Iterable[int]) -> None:
        """Number the ranks in this order, since a rank's number says which clients it hosts."""
        own, order = self.launched_ranks[self.rank], list(launched_ranks)
        if order != self.launched_ranks:
            self.rank, self.launched_ranks, self.groups = order.index(own), order, {}

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Wrap communication. It opens with a roll call, where a rank that has failed can say so."""
        if self._communicating or self.size == 1:
            yield
            return
        self._roll_call(None)
        with self._in_step():
            yield

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Turn an error on one rank into the same error on all of them."""
        try:
            yield
            with self.communicating():
                pass
        except Exception as error:
            if self.size > 1 and not self.broken and not self._is_shared(error):
                self._roll_call(error)
            raise
        except BaseException:  # sys.exit or a second Ctrl-C, which wait for nobody
            self.broken = self.size > 1
            raise

    def _is_shared(self, error: BaseException | None) -> bool:
        """A caller may have reworded the error that all ranks know."""
        return error is not None and (error is self._shared_error or self._is_shared(error.__context__))

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """An error in here leaves the ranks out of step, so they must not communicate again."""
        self._communicating = True
        try:
            yield
        except BaseException as error:
            self.broken = True
            report_here(error)
            # A stopped rank cannot hear the launcher's SIGTERM. Woken, it might wait for a whole timeout itself.
            for pid in self._siblings:
                with suppress(psutil.Error):
                    if (sibling := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
                        sibling.kill()
            raise
        finally:
            self._communicating = False

    def _roll_call(self, error: Exception | None) -> None:
        with self._in_step():
            if not self.all_reduce_max([error is not None])[0]:
                return
            private = f"rank {self.launched_ranks[self.rank]} has stopped, and its own log says why."
            # A site's error may quote its data.
            reports = self.gather(
                error and ((isinstance(error, InputError), private) if self.are_sites else _describe(error))
            )
        if self.are_sites and error:
            self._shared_error = error
            raise error
        where, (bad_input, text) = first_report(reports)
        self._shared_error = (InputError if bad_input else RunError)(text if self.are_sites else where + text)
        raise self._shared_error from error

    def sum_tensor(self, tensor: Tensor, *, mixing: bool = False) -> Tensor:
        """Sum a tensor on the rank's device over all ranks; in place, if it is contiguous."""
        if mixing:
            self._count_reduction(tensor, self.size)
        return self._all_reduce(tensor, dist.ReduceOp.SUM)

    def max_tensor(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor, dist.ReduceOp.MAX)

    def all_reduce_sum(self, numbers: Sequence[float]) -> list[float]:
        return self.sum_tensor(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def all_reduce_max(self, numbers: Sequence[float]) -> list[float]:
        return self.max_tensor(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def _all_reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        tensor = tensor.contiguous()  # Gloo silently reduces the wrong memory otherwise
        if self.size > 1 and tensor.numel():
            self._collective(dist.all_reduce, tensor, operation)
        return tensor

    def _collective(self, function: Callable[..., Any], *arguments: Any) -> None:
        """It is complete on return, so reading its result never waits for a peer."""
        with self.communicating():
            with on_the_wire(self.launched_ranks[self.rank]):
                handle = function(*arguments, async_op=True)
            self._transfer([handle]).wait()

    def _transfer(self, handles: Iterable[Any]) -> Transfer:
        return Transfer(handles, self.launched_ranks[self.rank], self._nccl_timeout)

    def take_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with rank 0's."""
        with self.communicating():
            for tensor in tensors if self.size > 1 else ():
                if tensor.numel():
                    raw = tensor.detach().to(self.device).contiguous().view(-1).view(torch.uint8)
                    self._collective(dist.broadcast, raw, self.launched_ranks[0])
                    tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. It travels as JSON, so that nothing from the network is unpickled."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        with self.communicating():
            padded = bytearray(text.ljust(int(self.all_reduce_max([len(text)])[0])))
            local = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
            texts = [torch.empty_like(local) for _ in range(self.size)]
            self._collective(dist.all_gather, texts, local)
        return [json.loads(texts[rank].cpu().numpy().tobytes()) for rank in self.launched_ranks]

    def first_of_all(self, message: str | None) -> str | None:
        """The message of the lowest rank that has one, on every rank."""
        return next(filter(None, self.gather(message)), None)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer:
        """Start one batch with at most one message to and from each peer, so that none needs a tag."""
        operations = [
            dist.P2POp(operation, tensor, self.launched_ranks[peer])
            for operation, tensors in ((dist.irecv, receives), (dist.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        self.sent_bytes += sum(tensor.nbytes for tensor in sends.values())
        with on_the_wire(self.launched_ranks[self.rank]):
            return self._transfer(dist.batch_isend_irecv(operations) if operations else ())

    @contextmanager
    def exchanging(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Iterator[None]:
        """An exchange that flies while the body runs. The body must not communicate."""
        with self.communicating():
            transfer = self.exchange(sends, receives)
        failure = None
        try:
            yield
        except Exception as error:  # the peers can be told of it only once the transfer has ended
            failure = error
        with self._in_step():
            transfer.wait()
        if failure:
            raise failure

    def form_groups(self, groups: Iterable[Members]) -> None:
        """Every rank calls this with the same groups in the same order, member or not."""
        for members in groups:
            if members not in self.groups:
                with on_the_wire(self.launched_ranks[self.rank]):
                    whole = len(members) == self.size
                    self.groups[members] = (
                        None
                        if whole
                        else dist.new_group(
                            sorted(self.launched_ranks[rank] for rank in members), self._group_timeout
                        )
                    )

    def reduce(self, tensors: Mapping[Members, Tensor]) -> Transfer:
        """Sum each tensor over its group. Groups overlap, so they take turns, in one order on all ranks."""
        transfer = Transfer()
        for members in sorted(tensors):
            transfer.wait()
            self._count_reduction(tensors[members], len(members))
            with on_the_wire(self.launched_ranks[self.rank]):
                transfer = self._transfer(
                    [dist.all_reduce(tensors[members], group=self.groups[members], async_op=True)]
                )
        return transfer

    def _count_reduction(self, tensor: Tensor, members: int) -> None:
        self.sent_bytes += 2 * (members - 1) / members * tensor.nbytes


def group_timeout(timeout: float, nccl: bool) -> timedelta:
    """Gloo raises at a group's timeout. NCCL aborts the process, so `Transfer` must give up first."""
    return timedelta(seconds=timeout + WATCHDOG_GRACE if nccl else timeout)


def first_report(reports: Sequence[Any]) -> tuple[str, Any]:
    """The first of the ranks' reports that is not None, after the words that say whose it is, unless all agree."""
    rank, first = next((rank, report) for rank, report in enumerate(reports) if report)
    return "" if all(report == first for report in reports) else f"on rank {rank}: ", first


def _describe(error: Exception) -> tuple[bool, str]:
    if isinstance(error, InputError | RunError):
        return isinstance(error, InputError), str(error)
    return False, "".join(traceback.format_exception(error)).rstrip()
