"""The verbs that an algorithm sees. No rank and no device appears in them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dfl_dist.errors import InputError
from dfl_dist.federation.copy_check import unwatched
from dfl_dist.federation.overlap import train_while_sending
from dfl_dist.federation.rates import learning_rate
from dfl_dist.federation.round import Round, read_only_error
from dfl_dist.federation.rows import Rows
from dfl_dist.federation.scalars import users_scalar
from dfl_dist.local.arithmetic import empty_rows
from dfl_dist.local.engine import Engine
from dfl_dist.local.optimizers import count_each_weight
from dfl_dist.local.registry import ENGINES
from dfl_dist.local.step import StepSettings
from dfl_dist.local.work_space import Carried, Hooks, TrainingCall
from dfl_dist.messages.message import Message
from dfl_dist.messages.reading import Inbox
from dfl_dist.randomness import generator


class Federation:
    """The object that an algorithm is given each round: this process's clients, and the verbs that act on them.

    A model is a flat vector of the trainable parameters. A per-client tensor has one row for each of `clients`;
    `train` and `mean` also take one with rows for the active clients alone. Every process runs the same
    algorithm on its own rows, so all must call the same verbs in the same order.
    """

    def __init__(self, current: Round) -> None:
        rank, round = current.rank, current.number
        self._rank, self._current = rank, current
        self._sampling = replace(rank.work.sampling, round=round)
        self._rows = Rows(
            rank.clients, np.flatnonzero(current.active[rank.block]).tolist(), len(rank.network.initial)
        )
        counts = rank.sample_counts[rank.block]

        self.config: Any = rank.config.for_users()  # no type can list the keys of users' parts
        self.round = round  # from 1; 0 in `init`
        self.lr: float = learning_rate(rank.config, max(round, 1))
        self.clients: range = rank.clients
        self.initial: Tensor = rank.network.initial.clone()  # the model that every client starts from
        self.active = current.read_only("active", current.active[rank.block])  # drawn, and not absent
        self.active_count = int(current.active.sum())  # in the whole federation
        self.sample_counts = current.read_only("sample_counts", counts)
        self.step_counts = current.read_only("step_counts", self._sampling.step_counts(counts))
        self.doubly_stochastic: bool = rank.topology is None or rank.topology.doubly_stochastic
        self.attacker_ids: list[int] = rank.messenger.rules.attacker_ids  # in the whole federation
        self.buffers: Tensor = rank.buffers["floats"]  # a row for each client, such as BatchNorm's statistics

    def __setattr__(self, name: str, value: Any) -> None:
        if vars(self).get(name, value) is not value:  # `fed.buffers *= 2` assigns the same object
            raise read_only_error(name)
        super().__setattr__(name, value)

    def for_each_client(self, value: Tensor) -> Tensor:
        """A new per-client tensor, with `value` in every row."""
        rows = value.to(self.initial.device).expand(len(self.clients), *value.shape)
        return rows.clone(memory_format=torch.contiguous_format)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of a model, or of rows of models, by parameter name."""
        parts = self._rank.network.layout.split(vector)
        self._current.sender.note_split(vector, parts)
        return parts

    def rng(self, purpose: str, client: int = 0) -> np.random.Generator:
        """Random numbers that depend on the seed, the purpose, the client and the round, and on nothing else."""
        return generator(self._rank.config.seed, f"algorithm/{purpose}", client, self.round)

    def eigenvalues(self) -> np.ndarray:
        """Eigenvalues of round 1's W^Q, other than the 1 of consensus. `Topology.eigenvalues` says which."""
        return self._rank.topology.eigenvalues() if self._rank.topology else np.empty(0)

    def train(
        self,
        x: Tensor,
        *,
        correction: Tensor | None = None,
        pull: float = 0.0,
        anchor: Tensor | None = None,
        mask: Tensor | None = None,
        step_scale: Tensor | None = None,
        direction_sum: Tensor | None = None,
        carry: Mapping[str, Tensor] | None = None,
        accumulate: Callable[[Tensor, Carried], Carried] | None = None,
        gradient: Callable[[Tensor, Carried], Tensor] | None = None,
        update: Callable[[Tensor, Tensor, Tensor, Carried], Tensor] | None = None,
        project: Callable[[Tensor, Carried], Tensor] | None = None,
        only: Iterable[str] | None = None,
        epochs: int | None = None,
    ) -> Tensor:
        """Run the active clients' local steps. A per-client `x` is trained in place and returned. A single
        model is every active client's start, and the result has a new row for each of them.

        A client has its weights y and its direction d: the gradient after SAM, clipping and decay (but not
        AdamW's). These arguments change each step as data, so every engine can apply them. Each tensor has a row
        for each client, or, except for `direction_sum`, is one vector for all:

            direction_sum   d is added to it, in place
            correction      is added to d, before the optimizer
            pull, anchor    pull * (y - anchor) is added to d too; the anchor is by default the client's start
            step_scale      one number for each client, by which the optimizer's direction is multiplied
            mask            y is multiplied by it after the step

        The hooks can do more, but keep a run off the `native` engine. They are pure functions of one client's
        vectors, and `carried` has its rows of `carry` and its "start". Each step calls:

            accumulate(d, carried)     -> new values for tensors in `carry`, which change in place
            gradient(y, carried)       -> a term to add to d, before the optimizer
            update(y, d, lr, carried)  -> the next y, in place of y - lr * d, with d after the optimizer
            project(y, carried)        -> the next y, constrained

        `only` names the parameters that move. `epochs` replaces the run's local_epochs or local_steps.
        Each call starts the optimizer afresh, unless the run has keep_optimizer_state.
        """
        rank, current = self._rank, self._current
        only = [only] if isinstance(only, str) else only
        if not (isinstance(pull, Real) and math.isfinite(pull)):
            raise InputError(f"algorithm: pull must be one finite number, but is {pull!r}.")
        hooks = Hooks(gradient, accumulate, update, project, only=None if only is None else tuple(only))
        if unknown := set(hooks.only or ()) - set(rank.network.layout.shapes):
            raise InputError(f"algorithm: `only` names {min(unknown)}, which is no trainable parameter.")
        if "start" in (carry or {}):
            raise InputError(
                'algorithm: `carry` cannot hold "start", which hooks are always given. Rename it.'
            )
        if epochs is not None and epochs < 1:
            raise InputError(f"algorithm: train needs epochs of at least 1, not {epochs}.")
        current.require_agreement(f"train({', '.join([f'epochs={epochs}', *hooks.functions()])})")
        starts = self._rows.models(x)
        z = empty_rows(x, len(starts)) if x.dim() == 1 else x
        carried = {
            name: self._rows.of_active(rows, f"carry[{name!r}]") for name, rows in (carry or {}).items()
        }
        vectors = {"correction": correction, "mask": mask, "direction_sum": direction_sum}
        terms = {name: self._rows.term(name, value) for name, value in vectors.items() if value is not None}
        if step_scale is not None:
            if not (isinstance(step_scale, Tensor) and step_scale.dim() == 1):
                raise InputError("algorithm: step_scale must be a vector with one number for each client.")
            terms["step_scale"] = self._rows.of_active(step_scale[:, None], "step_scale")
        if pull:
            terms["anchor"] = starts if anchor is None else self._rows.term("anchor", anchor)
        changed = {"x": z} | {f"carry[{name!r}]": rows for name, rows in (carry or {}).items()}
        changed |= {} if direction_sum is None else {"direction_sum": direction_sum}
        expanded = {
            name: rows._version for name, rows in changed.items() if len(rows) > 1 and not rows.stride(0)
        }
        call = replace(
            self._call(starts, self._rows.of_active(z, "x")),
            hooks=hooks,
            carry=carried,
            terms=terms,
            pull=pull,
        )
        if epochs is not None:
            call = replace(call, sampling=replace(call.sampling, local_epochs=epochs, local_steps=None))
        if only is not None:
            count_each_weight(rank.optimizer_state, len(self.initial))
        current.train(call, lambda engine: engine.train(call))
        if written := [name for name, version in expanded.items() if changed[name]._version != version]:
            raise InputError(
                f"algorithm: train changes {written[0]}, whose rows share their memory. "
                "Make it with fed.for_each_client, not with expand."
            )
        current.note_result("train", [z])
        return z

    def train_and_gossip(self, x: Tensor) -> None:
        """The same as `train(x)` and then `gossip(x)`, but rows travel to other ranks while clients still train."""
        rank, current, rows = self._rank, self._current, self._rows.models(x)
        self._rows.require_mixable(x)
        matrices = current.matrices_for("row")
        current.require_agreement(f"train_and_gossip({x.dtype})")
        call = self._call(rows, rows)

        def train(engine: Engine) -> Tensor:
            losses, current.sender.arrived = train_while_sending(rank, engine, call, x, matrices)
            return losses

        current.train(call, train)
        self.gossip(x)

    def _call(self, starts: Sequence[Tensor], results: Sequence[Tensor]) -> TrainingCall:
        rank, trainings = self._rank, self._current.trainings
        sampling = replace(self._sampling, stream=f"/{trainings}" if trainings else "")
        return TrainingCall(
            self._rows.active,
            starts,
            results,
            rank.buffers,
            sampling,
            self.lr,
            optimizer_state=rank.optimizer_state,
        )

    def gradients(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each active client's row number, with the plain gradient of one fresh batch at its model."""
        rank = self._rank
        sampling = replace(self._sampling, local_steps=1, stream="/gradient")
        self._current.count_gradients(sampling, passes=1)
        engine = ENGINES["eager"](replace(rank.work, settings=StepSettings()))
        untouched = {kind: rows.clone() for kind, rows in rank.buffers.items()}
        hooks = Hooks(update=lambda y, d, lr, carried: d)
        for row, model in zip(self._rows.active, self._rows.models(x), strict=True):
            result = torch.empty_like(model)
            engine.train(TrainingCall([row], [model], [result], untouched, sampling, self.lr, hooks))
            yield row, result

    def gossip(
        self,
        *tensors: Tensor | Message,
        weights: Literal["row", "column", "sum"] = "row",
        message_bytes: int | None = None,
    ) -> None:
        """Mix per-client float tensors in place, by the round's Q gossip steps.

        Each tensor passes on its own through the run's attack, compressor and aggregator.

        `weights`: "row" is the graph's W. With "column" each client splits its value evenly among those who
        read it, as push-sum needs. With "sum" each adds up its own and its neighbours' values.
        `message_bytes`: what one message would take in a real network, if not a row of each tensor.
        """
        current = self._current
        if weights not in ("row", "column", "sum"):
            raise InputError(f'algorithm: gossip takes weights="row", "column" or "sum", not {weights!r}.')
        matrices, messages = current.matrices_for(weights), list(map(current.sender.message, tensors))
        for message in messages:
            self._rows.require_mixable(message.rows)
        described = ", ".join(map(_describe, messages))
        current.require_agreement(f"gossip({described}, {weights=}, message_bytes={message_bytes})")
        with self._rank.stopwatch.phase("mixing"):
            unwatched(lambda: current.sender.gossip(messages, matrices, weights, message_bytes))
        current.note_result("gossip", [message.rows for message in messages])

    def exchange(self, *tensors: Tensor | Message, step: int = 0) -> Iterator[Inbox]:
        """Send each client's rows of these tensors, of any type, along the edges of one of the round's Q steps.

        Yields (row, senders, weights, messages) for each client. `messages` has a tensor for each one that was
        given, with a row from each sender. A client is its own first sender. All is sent before this returns,
        so the tensors may change while the inboxes are read.
        """
        rank, current = self._rank, self._current
        matrices = current.graph("exchange")
        messages = list(map(current.sender.message, tensors))
        if not (messages and all(message.rows.shape[:1] == (len(self.clients),) for message in messages)):
            raise InputError(
                "algorithm: exchange takes one or more tensors, with a row for each of fed.clients."
            )
        if step not in range(len(matrices)):
            raise InputError(
                f"algorithm: exchange takes a step from 0 to Q - 1 = {len(matrices) - 1}, not {step!r}."
            )
        if rank.config.chebyshev:
            raise InputError("algorithm: it calls exchange, which has W's own weights. Set chebyshev=false.")
        current.require_agreement(f"exchange({', '.join(map(_describe, messages))}, step={step})")
        with rank.stopwatch.phase("mixing"):
            return unwatched(lambda: current.sender.exchange(messages, matrices[step]))

    def mean(
        self, tensor: Tensor | Message, weights: Tensor | None = None, *, message_bytes: int | None = None
    ) -> Tensor:
        """The mean of the rows of all processes, weighted if `weights` has a number for each row.

        It counts as one message to each active client, of `message_bytes` or else of one row, and passes through
        the run's attack and aggregator. With message_bytes=0 it is a measurement, of the honest clients alone.
        """
        rank, current = self._rank, self._current
        is_measured = message_bytes == 0
        message = current.sender.message(tensor, is_sent=not is_measured)
        tensor = message.rows
        clients = self._rows.clients_of(tensor, "the tensor for mean")
        shares = np.ones(len(tensor)) if weights is None else weights.double().cpu().numpy()
        if shares.shape != (len(tensor),):
            raise InputError(
                f"algorithm: mean needs one weight for each of {len(tensor)} rows, not {shares.shape}."
            )
        current.require_agreement(f"mean({_describe(message)}, message_bytes={message_bytes})")
        shares = shares * rank.honest[clients] if is_measured else shares
        if current.is_checked and not rank.world.all_reduce_sum([shares.sum()])[0]:
            if self.active_count:
                raise InputError(
                    f"algorithm: the weights of fed.mean add up to 0 in round {self.round}, so that mean does "
                    "not exist. Skip the call in such a round."
                )
            raise InputError(
                f"algorithm: no client is active in round {self.round}, so their mean does not exist. "
                "Put the call under `if fed.active_count:`."
            )
        if current.trainings and current.server_weights is None and tensor.dim() > 1 and not is_measured:
            current.server_weights = np.zeros(len(self.clients))
            current.server_weights[slice(None) if len(shares) == len(self.clients) else self._rows.active] = (
                shares
            )
        with rank.stopwatch.phase("mixing"):
            floats = tensor if tensor.is_floating_point() else tensor.to(self.initial.dtype)
            if is_measured:
                return rank.mean(floats, shares)
            mean = current.sender.to_server(replace(message, rows=floats), clients, shares)
        size = mean.nbytes if message_bytes is None else message_bytes
        current.sender.client_bytes += self.active_count * math.ceil(size)
        return mean

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a scalar to the round's metrics: one number, or one for each client, averaged over the honest."""
        numbers = users_scalar(name, value)
        if numbers.dim():
            self._current.require_agreement(f"log({name!r}, a number for each client)")
            honest = self._rank.honest[self._rows.clients_of(numbers, name)] if self.attacker_ids else None
            numbers = self._rank.mean(numbers.to(self.initial.device), honest)
        else:
            self._current.require_agreement(f"log({name!r})", {f"the scalar {name}": float(numbers)})
        self._current.scalars[name] = float(numbers)


def _describe(message: Message) -> str:
    kind = "buffers" if message.is_buffers else "rows"
    return f"{message.rows.dtype} {kind} of shape {tuple(message.rows.shape[1:])}"
