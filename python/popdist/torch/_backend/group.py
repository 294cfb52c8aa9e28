"""The process group: PyTorch's calling conventions on top of `collectives` and `messages`."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from popdist import _core
from popdist.torch._backend import collectives, roll_call
from popdist.torch._backend.messages import Mailroom
from popdist.torch._backend.torch_hooks import claim_the_cpu, profiled
from popdist.torch._backend.untraced import untraced
from popdist.torch._backend.work import Work
from popdist.torch._backend.worker import Worker

Tensors = list[Tensor]
Rows = list[Tensors] | Tensors
Collective = Callable[..., None]

is_profiling = torch._C._autograd._profiler_enabled
OP_NAMES = {op: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


# Most methods have two forms: lists with an options object, or one tensor with a root, a reduction
# and a timeout in the options' place. PyTorch's stubs spell them as overloads.
# mypy: disable-error-code="override, assignment"
@untraced
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, members: _core.Communicator, name: str, seconds: float) -> None:
        super().__init__(members.index, members.size)  # type: ignore[call-arg]
        self._members, self._name, self._backend_name = members, name, "popdist"
        # Groups overlap in time, with each other and with the collectives on numpy arrays.
        self._communicator = members.duplicate(name, seconds)
        self._mailroom = Mailroom(members.duplicate(f"{name} messages", seconds), seconds)
        self._worker = Worker(seconds)
        self._calls = self._roll_calls = 0
        claim_the_cpu(self)

    def allreduce(self, tensors: Tensors | None = None, *short: Any, **named: Any) -> Work:
        opts, tensors = _options(short, named, "op"), _listed(tensors, named, "tensor")
        calls = [(each, opts.op) for each in tensors]
        return self._run("all_reduce", collectives.all_reduce, calls, tensors, tensors, opts)

    def reduce(self, tensors: Tensors | None = None, *short: Any, **named: Any) -> Work:
        opts, tensors = _options(short, named, "root", "op"), _listed(tensors, named, "tensor")
        calls = [(each, opts.op, opts.root) for each in tensors]
        return self._run("reduce", collectives.reduce, calls, tensors, tensors, opts)

    def broadcast(self, tensors: Tensors | None = None, *short: Any, **named: Any) -> Work:
        opts, tensors = _options(short, named, "root"), _listed(tensors, named, "tensor")
        calls = [(each, opts.root) for each in tensors]
        return self._run("broadcast", collectives.broadcast, calls, tensors, tensors, opts)

    def allgather(
        self, output_tensors: Rows, input_tensors: Tensors | None = None, *short: Any, **named: Any
    ) -> Work:
        rows, inputs = _nested(output_tensors), _listed(input_tensors, named, "input_tensor")
        calls, opts = [*zip(rows, inputs, strict=True)], _options(short, named)
        return self._run("all_gather", collectives.all_gather, calls, inputs, [*chain(*rows)], opts)

    def allgather_coalesced(
        self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None
    ) -> Work:
        rows = [[*each] for each in zip(*output_lists, strict=True)]
        return self.allgather(rows, input_list, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls, gather = [*zip(outputs, inputs, strict=True)], collectives.all_gather_single
        return self._run("all_gather", gather, calls, inputs, outputs, _options((opts,), {}))

    def gather(
        self, output_tensors: Rows, input_tensors: Tensors | None = None, *short: Any, **named: Any
    ) -> Work:
        opts, parts = _options(short, named, "root"), [*chain(*_nested(output_tensors))]
        inputs = _listed(input_tensors, named, "input_tensor")
        calls = [(parts, *inputs, opts.root)]
        return self._run("gather", collectives.gather, calls, inputs, parts, opts)

    def scatter(
        self,
        output_tensors: Tensors | None = None,
        input_tensors: Any = (),
        *short: Any,
        **named: Any,
    ) -> Work:
        opts, blocks = _options(short, named, "root"), [*chain(*_nested(input_tensors))]
        outputs = _listed(output_tensors, named, "output_tensor")
        calls = [(*outputs, blocks, opts.root)]
        return self._run("scatter", collectives.scatter, calls, blocks, outputs, opts)

    def reduce_scatter(
        self,
        output_tensors: Tensors | None = None,
        input_tensors: Any = (),
        *short: Any,
        **named: Any,
    ) -> Work:
        rows = _nested(named.pop("input", input_tensors))
        opts, outputs = _options(short, named, "op"), _listed(output_tensors, named, "output")
        calls = [(*pair, opts.op) for pair in zip(outputs, rows, strict=True)]
        reduce = collectives.reduce_scatter
        return self._run("reduce_scatter", reduce, calls, [*chain(*rows)], outputs, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        opts, reduce = _options((opts,), {}, "op"), collectives.reduce_scatter_single
        calls = [(*pair, opts.op) for pair in zip(outputs, inputs, strict=True)]
        return self._run("reduce_scatter", reduce, calls, inputs, outputs, opts)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        calls, opts = [(output_tensors, input_tensors)], _options((opts,), {})
        exchange = collectives.all_to_all
        return self._run("all_to_all", exchange, calls, input_tensors, output_tensors, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int] | None,
        input_split_sizes: list[int] | None,
        *short: Any,
        **named: Any,
    ) -> Work:
        call = (output, input, output_split_sizes, input_split_sizes)
        opts, exchange = _options(short, named), collectives.all_to_all_single
        return self._run("all_to_all", exchange, [call], [input], [output], opts)

    def barrier(self, *short: Any, **named: Any) -> Work:
        return self._run(
            "barrier", _core.Communicator.barrier, [()], [], [], _options(short, named)
        )

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        # No tag of a script is negative.
        self._roll_calls -= 1
        if self._members.index != 0:
            return roll_call.answer(self._mailroom, self._members.index, self._roll_calls)
        limit = timedelta(seconds=self._worker.seconds) if timeout is None else timeout
        roll_call.call(self._mailroom, self._members.size, self._roll_calls, limit, wait_all_ranks)

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._record("send", tensors, partial(self._mailroom.send, tensors[0], dstRank, tag))

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        start = partial(self._mailroom.receive, tensors[0], srcRank, tag)
        return self._record("recv", tensors, start)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        start = partial(self._mailroom.receive, tensors[0], None, tag)
        return self._record("recvAnySource", tensors, start)

    allreduce_coalesced = allreduce
    # The names in earlier releases of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self._worker.drain()
        self._mailroom.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._worker.seconds = self._mailroom.seconds = timeout.total_seconds()
        self._communicator = self._members.duplicate(self._name, self._worker.seconds)

    def asked_as(self, backend_name: str) -> None:
        """The profiler's events begin with the name that `get_backend` gives."""
        self._backend_name = backend_name

    def getBackendName(self) -> str:
        return "popdist"

    def _get_backend_name(self) -> str:
        return "popdist"

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _run(
        self,
        name: str,
        function: Collective,
        calls: list[Any],
        inputs: Tensors,
        results: Tensors,
        opts: "Options",
    ) -> Work:
        communicator = self._communicator
        if opts.seconds:
            communicator = self._members.duplicate(self._name, opts.seconds)
        self._calls += 1

        def action() -> None:
            for arguments in calls:
                function(communicator, *arguments)

        if is_profiling():
            start = partial(self._worker.run, action, results, is_async=opts.is_async)
            return self._record(name, inputs, start)
        return self._worker.run(action, results, is_async=opts.is_async)

    def _record(self, name: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
        return (
            profiled(f"{self._backend_name}:{name}", inputs, start) if is_profiling() else start()
        )


class Options(NamedTuple):
    is_async: bool
    seconds: float
    """0 stands for the group's timeout."""
    root: int
    op: str


def _options(short: tuple[Any, ...], named: dict[str, Any], *fields: str) -> Options:
    """Reads an options object, or the `fields` and then the timeout of a short form."""
    opts = short[0] if short else named.pop("opts", None)
    if (is_async := getattr(opts, "asyncOp", None)) is not None:
        root, op = opts.rootRank if "root" in fields else 0, "op" in fields and opts.reduceOp
        timeout = opts.timeout
    else:
        given = dict(zip([*fields, "timeout"], short, strict=False)) | named
        is_async, root, op = True, given.get("root") or 0, given.get("op")
        timeout = given.get("timeout")
    name = OP_NAMES[getattr(op, "op", op)] if op is not None and op is not False else "SUM"
    return Options(is_async, max(0.0, timeout.total_seconds()) if timeout else 0.0, root, name)


def _listed(tensors: Tensors | Tensor | None, named: dict[str, Any], short_name: str) -> Tensors:
    tensors = named[short_name] if tensors is None else tensors
    return [tensors] if isinstance(tensors, Tensor) else [*tensors]


def _nested(rows: Any) -> list[Tensors]:
    return [rows] if rows and isinstance(rows[0], Tensor) else rows
