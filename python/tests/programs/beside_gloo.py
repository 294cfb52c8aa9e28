"""Runs each operation on a popdist group and on a Gloo group, and compares the results."""

import itertools
import time
from datetime import timedelta

import numpy as np
import popdist.torch
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.utils.data import DataLoader

dist.init_process_group("popdist")
ME, SIZE = dist.get_rank(), dist.get_world_size()
LAST, AHEAD, BEHIND = SIZE - 1, (ME + 1) % SIZE, (ME - 1) % SIZE
GLOO = dist.new_group(backend="gloo")


def values(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(0, 4, shape).to(dtype)


def blanks(*shapes):
    return [torch.zeros(shape) for shape in shapes]


def all_reduce(group):
    results = []
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int32, torch.int64]
    arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    for dtype, op in [
        *itertools.product([*floats, *integers], arithmetic),
        *itertools.product(integers, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]),
        (torch.complex64, ReduceOp.SUM),
        (torch.bool, ReduceOp.MAX),
        (torch.float32, ReduceOp.AVG),
    ]:
        results.append(values(7, dtype=dtype))
        dist.all_reduce(results[-1], op, group)
    for tensor in values(), values(0), values(300_000), values(3, 4).T, nn.Parameter(values(2)):
        dist.all_reduce(tensor, group=group)
        results.append(tensor)
    sparse = values(5, 2).to_sparse(1)
    dist.all_reduce(sparse, group=group)
    together = [values(2), values(3)]
    dist.all_reduce_coalesced(together, group=group)
    return [*results, sparse.to_dense(), *together]


def rooted(group):
    sent, reduced, scattered = values(2, 3, dtype=torch.bool), values(5), values(4)
    gathered = blanks(*[4] * SIZE) if ME == LAST else None
    dist.broadcast(sent, LAST, group)
    dist.reduce(reduced, LAST, ReduceOp.MAX, group)
    dist.gather(values(4), gathered, LAST, group)
    dist.scatter(scattered, gathered and gathered[::-1], LAST, group)
    others = [values(3, dtype=torch.complex64), values(300_001)]
    for tensor in others:
        dist.reduce(tensor, LAST, group=group)
    return [sent, scattered, gathered, [reduced, others] if ME == LAST else None]


def short_forms(group):
    total, sent, largest, parts = values(3), values(3), values(3), blanks(*[3] * SIZE)
    group.allreduce(total, ReduceOp.SUM).wait()
    group.broadcast(sent, LAST).wait()
    group.reduce(largest, 0, ReduceOp.MAX).wait()
    group.allgather(parts, values(3)).wait()
    group.allreduce(total, op=ReduceOp.MAX).wait()
    group.broadcast(tensor=sent, root=0, timeout=timedelta(minutes=1)).wait()
    group.barrier(timeout=timedelta(minutes=1)).wait()
    return [total, sent, parts, largest if ME == 0 else None]


def all_gather(group):
    parts, joined, in_place = blanks(*[(2, 3)] * SIZE), values(2 * SIZE, 3), values(SIZE, 2)
    dist.all_gather(parts, values(2, 3), group)
    dist.all_gather_into_tensor(joined, values(2, 3), group)
    dist.all_gather_into_tensor(in_place, in_place[ME : ME + 1], group)
    dist.all_gather(large := blanks(*[50_000] * SIZE), values(50_000), group)
    return [parts, joined, in_place, large]


def reduce_scatter(group):
    from_list, from_tensor = blanks(3, (2, 3))
    dist.reduce_scatter(from_list, list(values(SIZE, 3)), group=group)
    dist.reduce_scatter_tensor(from_tensor, values(2 * SIZE, 3), group=group)
    dist.reduce_scatter_tensor(large := values(300_001), values(300_001 * SIZE), group=group)
    return [from_list, from_tensor, large]


def all_to_all(group):
    rows = [ME + peer for peer in range(SIZE)]
    even, uneven = blanks(2 * SIZE, (sum(rows), 2))
    dist.all_to_all_single(even, values(2 * SIZE), group=group)
    dist.all_to_all_single(uneven, values(sum(rows), 2), rows, rows, group)
    listed, blocks = blanks(*[2] * SIZE), values(SIZE, 2)
    if group is GLOO:
        dist.all_to_all_single(stacked := torch.zeros(SIZE, 2), blocks, group=group)
        listed = list(stacked)
    else:
        dist.all_to_all(listed, list(blocks), group)
    return [even, uneven, listed]


def messages(group):
    first, second, large = blanks(2, 3, 2_000_000)
    outgoing = [values(2), values(3), values(2_000_000)]
    sends = [dist.isend(tensor, AHEAD, group, tag) for tag, tensor in enumerate(outgoing[:2])]
    dist.recv(second, BEHIND, group, 1)
    dist.recv(first, BEHIND, group, 0)
    swap = [dist.P2POp(dist.isend, outgoing[2], AHEAD, group)]
    swap.append(dist.P2POp(dist.irecv, large, BEHIND, group))
    for work in sends + dist.batch_isend_irecv(swap):
        work.wait()
    return [first, second, large]


def loose_messages(group):
    roomy, sources = values(5), []
    sending = dist.isend(values(3), AHEAD, group)
    dist.recv(roomy, BEHIND, group)
    sending.wait()
    if ME != 0:
        dist.send(torch.tensor(ME), 0, group, tag=7)
    for _ in range(SIZE - 1 if ME == 0 else 0):
        source = dist.recv(sender := torch.tensor(0), group=group, tag=7)
        assert source == sender
        sources.append(source)
    dist.monitored_barrier(group, timedelta(minutes=1))
    return [roomy, sorted(sources)]


def callbacks(group):
    """The calls are made in one order on every rank, as Gloo needs."""

    def sum_again(done):
        dist.all_reduce(again := done.value()[0] * 2, group=group)
        return dist.all_reduce(again, group=group, async_op=True).get_future().wait()[0]

    first, second = (dist.all_reduce(values(3), group=group, async_op=True) for _ in range(2))
    nested = first.get_future().then(sum_again).wait()
    for _ in range(100):
        work = dist.all_reduce(values(1), group=group, async_op=True)
        future = work.get_future()
        assert work.wait() and future.done() and work.get_future().done()
    return [nested, second.get_future().wait()]


def objects(group):
    everyone, sent, scattered = [None] * SIZE, [ME, -ME], [None]
    gathered = [None] * SIZE if ME == 0 else None
    dist.all_gather_object(everyone, [ME] * ME, group)
    dist.broadcast_object_list(sent, LAST, group)
    dist.gather_object({"rank": ME}, gathered, 0, group)
    dist.scatter_object_list(scattered, gathered, 0, group)
    dist.barrier(group)
    return [everyone, sent, gathered, scattered]


def asynchronous(group):
    tensors = [values(100_000), values(3), values(5)]
    works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors[:2]]
    dist.broadcast(tensors[2], 0, group)
    assert works[0].wait() and works[0].is_completed()
    return [tensors, works[1].get_future().then(lambda done: done.value()[0] + 1).wait()]


def distributed_data_parallel(group):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model.register_parameter("unused", nn.Parameter(torch.ones(1)))
    wrapped = nn.parallel.DistributedDataParallel(
        model, process_group=group, find_unused_parameters=True
    )
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    with wrapped.join():
        for _ in range(3 + ME):
            optimizer.zero_grad()
            wrapped(torch.randn(4, 6)).square().mean().backward()
            optimizer.step()
    return list(model.parameters())


def subgroups(group):
    pair = dist.new_group([0, LAST], backend=dist.get_backend(group))
    tensor = values(4)
    if ME in (0, LAST):
        dist.broadcast(tensor, LAST, pair)
        dist.all_reduce(tensor, group=pair)
    return tensor


def compare(operation):
    results = []
    for group in dist.group.WORLD, GLOO:
        torch.manual_seed(ME)
        results.append(operation(group))
    torch.testing.assert_close(*results, msg=lambda text: f"{operation.__name__}: {text}")


def check_that_async_work_returns_before_the_peers_arrive():
    if ME != 0:
        popdist.barrier()
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    if ME == 0:
        with pytest.raises(popdist.Timeout):
            work.wait(timedelta(milliseconds=20))
        popdist.barrier()
    assert work.wait() and total == SIZE


def check_that_a_callback_can_wait_for_a_later_future():
    if ME != 0:
        popdist.barrier()
    first, second = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
    both = first.then(lambda done: done.value()[0] + second.wait()[0])
    if ME == 0:
        popdist.barrier()
    assert both.wait() == 2 * SIZE


def check_power_sgd_with_many_buckets():
    """On Gloo, the calls of its callbacks race with those of the next bucket."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    wrapped.register_comm_hook(powerSGD_hook.PowerSGDState(None, 1, 2), powerSGD_hook.powerSGD_hook)
    for _ in range(8):
        time.sleep(0.002 * ME)
        wrapped(torch.randn(4, 64)).sum().backward()
    gradients = popdist.all_gather(
        torch.cat([it.grad.view(-1) for it in model.parameters()]).numpy()
    )
    assert (gradients == gradients[0]).all()


def check_that_a_roll_call_names_the_absent_rank():
    group = dist.new_group(timeout=timedelta(seconds=1))
    if ME == 0:
        with pytest.raises(RuntimeError, match=f"Ranks .*{LAST} failed to pass"):
            dist.monitored_barrier(group, timedelta(milliseconds=100), wait_all_ranks=True)
        with pytest.raises(popdist.Timeout):
            dist.recv(torch.zeros(1), group=group)
    dist.barrier()


def check_that_destroying_a_group_finishes_its_calls():
    group = dist.new_group()
    time.sleep(0.1 * ME)
    dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
    dist.destroy_process_group(group)
    assert total == SIZE


def check_strides_and_uneven_lengths():
    grid = torch.arange(12.0).view(3, 4)
    dist.all_reduce(grid[:, 1])
    assert grid[1].tolist() == [4, 5 * SIZE, 6, 7]
    dist.all_gather(parts := blanks(*range(SIZE)), torch.ones(ME))
    assert [part.sum() for part in parts] == list(range(SIZE))


def check_samplers_with_forked_workers():
    data = np.arange(10 * SIZE + 1)
    sampler = popdist.torch.EvaluationSampler(data)
    loader = DataLoader(data, 4, sampler=sampler, num_workers=1, multiprocessing_context="fork")
    mine = torch.cat(list(loader)).tolist()
    assert np.concatenate(popdist.all_gather_object(mine)).tolist() == data.tolist()

    sampler = popdist.torch.TrainingSampler(data, 5, seed=1)
    first_epoch = [batch.tolist() for batch in DataLoader(data, batch_sampler=sampler)]
    assert len(sampler) == 2 and len(np.unique(popdist.all_gather(first_epoch))) == 10 * SIZE
    sampler.set_epoch(1)
    assert list(sampler) != first_epoch


for each in all_reduce, rooted, all_gather, reduce_scatter, all_to_all, messages, objects:
    compare(each)
for each in (
    short_forms,
    loose_messages,
    asynchronous,
    callbacks,
    distributed_data_parallel,
    subgroups,
):
    compare(each)
check_that_async_work_returns_before_the_peers_arrive()
check_that_a_callback_can_wait_for_a_later_future()
check_power_sgd_with_many_buckets()
check_that_a_roll_call_names_the_absent_rank()
check_that_destroying_a_group_finishes_its_calls()
check_strides_and_uneven_lengths()
check_samplers_with_forked_workers()
dist.destroy_process_group()
print("all checks passed")
