"""Which replicas share a variable."""

from dataclasses import dataclass

from popart._enums import CommGroupType, VariableRetrievalMode
from popart._errors import popart_exception


@dataclass(slots=True)
class CommGroup:
    """A division of the replicas into groups. `replicaGroupSize` counts a group's members."""

    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


class VariableSettings:
    """How a variable is shared and read back. Either argument may be left out."""

    __slots__ = ("_group", "_retrieval")

    def __init__(
        self,
        sharedVariableDomain_: CommGroup | VariableRetrievalMode | None = None,
        retrievalMode_: VariableRetrievalMode = VariableRetrievalMode.OnePerGroup,
    ) -> None:
        if isinstance(sharedVariableDomain_, VariableRetrievalMode):
            retrievalMode_ = sharedVariableDomain_
            sharedVariableDomain_ = None
        if retrievalMode_ is VariableRetrievalMode.AllReduceReplicas:
            raise popart_exception("VariableRetrievalMode.AllReduceReplicas is not supported")
        self._group = sharedVariableDomain_ or CommGroup()
        self._retrieval = retrievalMode_

    def getSharedVariableDomain(self) -> CommGroup:
        return self._group

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._retrieval

    def getRealGroupSize(self, replicaCount: int) -> int:
        sizes = {CommGroupType.All: replicaCount, CommGroupType.Ungrouped: 1}
        size = sizes.get(self._group.type, self._group.replicaGroupSize)
        if size < 1 or replicaCount % size:
            raise popart_exception(
                f"the size of {self._group} must divide the {replicaCount} replicas"
            )
        return size

    def getGroupCount(self, replicaCount: int) -> int:
        return replicaCount // self.getRealGroupSize(replicaCount)

    def groups(self, replicaCount: int) -> list[list[int]]:
        """The members of each group."""
        size, count = self.getRealGroupSize(replicaCount), self.getGroupCount(replicaCount)
        if self._group.type is CommGroupType.Orthogonal:
            return [list(range(group, replicaCount, count)) for group in range(count)]
        return [list(range(group * size, (group + 1) * size)) for group in range(count)]

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        if self._retrieval is VariableRetrievalMode.AllReplicas:
            return replicaCount
        return self.getGroupCount(replicaCount)
