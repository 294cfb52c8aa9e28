"""Runs PyTorch's larger features on a popdist group and on a Gloo group, and compares the results.

It imports nothing of ours, since PyTorch finds the backend by itself. Its argument is a folder.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("popdist")
ME, SIZE, FOLDER = dist.get_rank(), dist.get_world_size(), Path(sys.argv[1])
GLOO = dist.new_group(backend="gloo")


def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 12))


def trained(model, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 12)).square().mean().backward()
        optimizer.step()
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]


def compiled_ddp(group):
    model = DistributedDataParallel(network().append(nn.BatchNorm1d(12)), process_group=group)
    return trained(torch.compile(model, backend="aot_eager"))


def hooks(group):
    results = []
    for state, hook in [
        (group, default_hooks.allreduce_hook),
        (group, default_hooks.fp16_compress_hook),
        (powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook),
        (
            post_localSGD_hook.PostLocalSGDState(group, group, 2),
            post_localSGD_hook.post_localSGD_hook,
        ),
    ]:
        model = DistributedDataParallel(network(), process_group=group)
        model.register_comm_hook(state, hook)
        results.append(trained(model))
    return results


def no_sync(group):
    model = DistributedDataParallel(network(), process_group=group, static_graph=False)
    with model.no_sync():
        model(torch.randn(6, 12)).sum().backward()
    local = model.module[0].bias.grad.clone()
    model(torch.randn(6, 12)).sum().backward()
    return [local, model.module[0].bias.grad]


def zero_redundancy(group):
    model = DistributedDataParallel(network(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.01)
    weights = trained(model, optimizer)
    optimizer.consolidate_state_dict()
    return [weights, optimizer.state_dict()["state"] if ME == 0 else None]


def sharded(group):
    model, mesh = network(), DeviceMesh.from_group(group, "cpu")
    for module in model[0], model[2], model:
        fully_shard(module, mesh=mesh)
    return model


def fsdp2(group):
    return trained(sharded(group))


def tensor_parallel(group):
    mesh, plan = (
        DeviceMesh.from_group(group, "cpu"),
        {"0": ColwiseParallel(), "2": RowwiseParallel()},
    )
    rows = distribute_tensor(torch.randn(7, 5), mesh, [Shard(0)])
    partial = DTensor.from_local(torch.randn(7, 5), mesh, [Partial()])
    moved = [
        it.redistribute(mesh, [to]).to_local()
        for it in (rows, partial)
        for to in (Shard(1), Replicate())
    ]
    torch.manual_seed(0)
    return [moved, trained(parallelize_module(network(), mesh, plan))]


def pipelining(group):
    results = []
    for kind in ScheduleGPipe, Schedule1F1B:
        part = network()
        stage = PipelineStage(part, ME, SIZE, torch.device("cpu"), group=group)
        schedule = kind(stage, 4, nn.functional.mse_loss)
        inputs, targets = torch.randn(2, 8, 12)
        schedule.step(*[inputs] * (ME == 0), target=targets if ME == SIZE - 1 else None)
        results.append([it.grad for it in part.parameters()])
    return results


def checkpoints(group):
    model, folder = sharded(group), FOLDER / dist.get_backend(group)
    weights = [it.detach().clone() for it in trained(model)]
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder, process_group=group).result()
    trained(model)
    checkpoint.load(model.state_dict(), checkpoint_id=folder, process_group=group)
    torch.testing.assert_close(trained(model, steps=0), weights, rtol=0, atol=0)
    return weights


def compiled_collectives(group):
    def exchange(values):
        return [
            functional.all_reduce(values, "avg", group) + 1,
            functional.all_gather_single(values, 0, group) + 1,
            functional.reduce_scatter_single(values, "sum", 0, group) + 1,
            functional.all_to_all_single(values, None, None, group) + 1,
            functional.broadcast(values, 1, group) + 1,
        ]

    values, ops = torch.randn(2 * SIZE), torch.ops._c10d_functional
    into = ops.all_gather_into_tensor_out(
        values, SIZE, group.group_name, out=torch.zeros(2 * SIZE**2)
    )
    compiled = torch.compile(exchange, backend="aot_eager", fullgraph=True)
    return [exchange(values), compiled(values), ops.wait_tensor(into)]


def profile(group):
    with torch.profiler.profile(record_shapes=True) as profiler:
        dist.all_reduce(torch.ones(3), group=group)
        dist.broadcast(torch.ones(2, 2), 0, group, async_op=True).wait()
    prefix = f"{dist.get_backend(group)}:"
    events = [it for it in profiler.events() if it.name.startswith(prefix)]
    assert [it.name.removeprefix(prefix) for it in events] == ["all_reduce", "broadcast"]
    return [it.input_shapes for it in events]


for feature in (
    *(compiled_ddp, hooks, no_sync, zero_redundancy, fsdp2, tensor_parallel, pipelining),
    *(checkpoints, compiled_collectives, profile),
):
    outcomes = []
    for each in dist.group.WORLD, GLOO:
        torch.manual_seed(ME)
        outcomes.append(feature(each))
    torch.testing.assert_close(*outcomes, msg=lambda text, it=feature: f"{it.__name__}: {text}")
dist.destroy_process_group()
print("all checks passed")
