"""Which samples this instance takes. Nothing here communicates."""

from popdist import _core
from popdist._job import topology

__all__ = ["DropRemainder", "TrainingOrder", "evaluation_shard"]


def evaluation_shard(samples: int) -> range:
    """This instance's samples when every sample must count exactly once. It may be empty."""
    return range(*topology().evaluation_shard(samples))


class DropRemainder:
    """Sample i goes to instance i mod N, and partial batches and steps are dropped.

    `str` gives the figures as a table.
    """

    def __init__(self, samples: int, batch_size: int) -> None:
        layout = topology()
        figures, self._table = layout.drop_remainder(samples, batch_size)
        (
            self.samples_per_shard,
            self.batches_per_shard,
            self.samples_discarded,
            self.batches_per_replica,
            self.batches_discarded,
            self.steps_per_execution,
            self.unscored,
        ) = figures
        self.samples = range(layout.instance_index, samples - self.unscored, layout.num_instances)
        """The samples that this instance scores."""

    def __str__(self) -> str:
        return self._table


class TrainingOrder:
    """The shuffled order of `poprun-rs train`, which depends on replicas and not on instances.

    `batch_size` is per replica. Steps count from the start of the run, across epochs.
    """

    def __init__(
        self, samples: int, batch_size: int, *, seed: int = 0, drop_remainder: bool = False
    ) -> None:
        layout = topology()
        first = layout.replica_index_offset
        self.replicas = range(first, first + layout.num_local_replicas)
        """The replicas of this instance."""
        self._arguments = (samples, seed, batch_size, layout.num_total_replicas, drop_remainder)
        self.steps_per_epoch = self._order().steps_per_epoch

    def batches(self, step: int) -> list[list[int]]:
        """The samples of each local replica. In an epoch's last step there may be few, or none."""
        order = self._order()
        return [order.batch(step, replica) for replica in self.replicas]

    def samples_in_step(self, step: int) -> int:
        """The samples that all replicas of the job together take in `step`."""
        return self._order().samples_in_step(step)

    def _order(self) -> _core.TrainingOrder:
        # It costs nothing to make, and not keeping it lets this object be pickled.
        return _core.TrainingOrder(*self._arguments)
