"""The process group: PyTorch's calling conventions on top of `_tensors`."""

import secrets
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from popdist import _core, _job
from popdist._errors import ConfigError
from popdist.torch import _tensors
from popdist.torch._messages import Mailbox
from popdist.torch._work import Work, Worker

Tensors = list[Tensor]
Rows = list[Tensors] | Tensors


# Most methods have two forms: lists with an options object, or one tensor with a root or a
# reduction in the options' place. PyTorch's stubs spell them as overloads.
# mypy: disable-error-code="override, assignment"
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, communicator: _core.Communicator) -> None:
        super().__init__(communicator.index, communicator.size)  # type: ignore[call-arg]
        self._communicator = communicator
        self._worker = Worker()
        self._mailboxes: dict[int, Mailbox] = {}
        self._name = self._description = ""

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors, op = _listed(tensors), _op(opts)
        return self._run(_tensors.all_reduce, [(each, op) for each in tensors], tensors, opts)

    def reduce(self, tensors: Tensors | Tensor, opts: Any, op: Any = None) -> Work:
        calls = [(each, _op(opts if op is None else op), _root(opts)) for each in _listed(tensors)]
        return self._run(_tensors.reduce, calls, _listed(tensors), opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        calls = [(each, _root(opts)) for each in _listed(tensors)]
        return self._run(_tensors.broadcast, calls, _listed(tensors), opts)

    def allgather(self, outputs: Rows, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        calls = list(zip(_nested(outputs), _listed(inputs), strict=True))
        return self._run(_tensors.all_gather, calls, [*chain(*_nested(outputs))], opts)

    def allgather_coalesced(self, by_rank: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self.allgather([list(each) for each in zip(*by_rank, strict=True)], inputs, opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        calls = list(zip(outputs, inputs, strict=True))
        return self._run(_tensors.all_gather_single, calls, outputs, opts)

    def gather(self, outputs: Rows, inputs: Tensors | Tensor, opts: Any) -> Work:
        parts = [*chain(*_nested(outputs))]
        return self._run(_tensors.gather, [(parts, *_listed(inputs), _root(opts))], parts, opts)

    def scatter(self, outputs: Tensors | Tensor, inputs: Rows, opts: Any) -> Work:
        call = (*_listed(outputs), [*chain(*_nested(inputs))], _root(opts))
        return self._run(_tensors.scatter, [call], _listed(outputs), opts)

    def reduce_scatter(self, outputs: Tensors | Tensor, inputs: Rows, opts: Any = None) -> Work:
        pairs = zip(_listed(outputs), _nested(inputs), strict=True)
        calls = [(*pair, _op(opts)) for pair in pairs]
        return self._run(_tensors.reduce_scatter, calls, _listed(outputs), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        blocks = [list(each.reshape(-1).tensor_split(self.size())) for each in inputs]
        return self.reduce_scatter(outputs, blocks, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run(_tensors.all_to_all, [(outputs, inputs)], outputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int] | None,
        input_rows: list[int] | None,
        opts: Any = None,
    ) -> Work:
        if not output_rows and not input_rows:
            return self._run(_tensors.all_to_all_single, [(output, tensor)], [output], opts)
        call = (self._split(output, output_rows), self._split(tensor, input_rows))
        return self._run(_tensors.all_to_all, [call], [output], opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._run(_core.Communicator.barrier, [()], [], opts)

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        return self._mailbox(destination).send(tensors[0], tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._mailbox(source).receive(tensors[0], tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("the popdist backend receives from one rank: pass `src`")

    allreduce_coalesced = allreduce
    # The names in earlier releases of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # The C++ class keeps these in a device backend, which a Python group does not have.
    def getBackendName(self) -> str:
        return "popdist"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _run(
        self, function: Callable[..., None], calls: list[Any], results: Tensors, opts: Any
    ) -> Work:
        communicator = self._communicator

        def action() -> None:
            for arguments in calls:
                function(communicator, *arguments)

        return self._worker.run(action, results, is_async=getattr(opts, "asyncOp", True))

    def _split(self, tensor: Tensor, rows: list[int] | None) -> Tensors:
        whole = tensor.detach()
        return list(whole.split_with_sizes(rows) if rows else whole.tensor_split(self.size()))

    def _mailbox(self, peer: int) -> Mailbox:
        mailbox = self._mailboxes.get(peer)
        return mailbox or self._mailboxes.setdefault(peer, Mailbox(self._communicator, peer))


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _nested(rows: list[Any]) -> list[Tensors]:
    return [rows] if rows and isinstance(rows[0], Tensor) else rows


def _root(opts: Any) -> int:
    return opts if isinstance(opts, int) else int(getattr(opts, "rootRank", 0))


def _op(opts: Any) -> str:
    reduction = getattr(opts, "reduceOp", opts)
    if reduction is None or isinstance(reduction, int):
        return "SUM"
    return str(getattr(reduction, "op", reduction).name)


def create_group(options: Any, _backend_options: object) -> ProcessGroup:
    """Called by `init_process_group` and `new_group`."""
    timeout = options.timeout.total_seconds()
    if members := options.global_ranks_in_group:
        communicator = _job.world().subgroup(members)
    else:
        communicator = _job.world(lambda: _core.Communicator(_own_job(options), timeout))
    if (communicator.index, communicator.size) != (options.group_rank, options.group_size):
        raise ConfigError(
            f"rank {options.group_rank} of {options.group_size} was asked for, but this process "
            f"is instance {communicator.index} of {communicator.size}"
        )
    # Groups overlap in time, with each other and with the collectives on numpy arrays.
    return ProcessGroup(communicator.duplicate(f"torch {options.group_id}", timeout))


def _own_job(options: Any) -> tuple[int, int, str] | None:
    """Ranks that a script started itself meet through PyTorch's store, on one host."""
    rank, size, store = options.group_rank, options.group_size, options.store
    if _job.topology().num_instances == size or _job.topology().num_instances > 1:
        return None
    host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    if rank == 0:
        store.set("popdist", f"{host} @popdist-{secrets.token_hex(16)}")
    first_host, rendezvous = store.get("popdist").decode().split()
    if host != first_host:
        raise ConfigError("start a job that spans hosts with poprun-rs, torchrun, srun or mpirun")
    return size, rank, rendezvous
