"""popdist's sharding as samplers for a DataLoader."""

from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from popdist.shard import TrainingOrder, evaluation_shard


class EvaluationSampler(Sampler[int]):
    """Gives each sample to exactly one instance. Unlike DistributedSampler it pads nothing, so
    instances may get different numbers of batches.
    """

    def __init__(self, dataset: Sized) -> None:
        self._samples = evaluation_shard(len(dataset))

    def __iter__(self) -> Iterator[int]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)


class TrainingSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields, step by step, the batch of each local replica in turn.

    A replica's batches are the same on any layout. With `drop_remainder=False`, those of an
    epoch's last step may be short or empty, and the `collate_fn` has to cope with that.
    """

    def __init__(
        self, dataset: Sized, batch_size: int, *, seed: int = 0, drop_remainder: bool = True
    ) -> None:
        self._order = TrainingOrder(
            len(dataset), batch_size, seed=seed, drop_remainder=drop_remainder
        )
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle, as with DistributedSampler."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        steps = self._order.steps_per_epoch
        for step in range(self._epoch * steps, (self._epoch + 1) * steps):
            yield from self._order.batches(step)

    def __len__(self) -> int:
        return self._order.steps_per_epoch * len(self._order.replicas)
