"""Sessions: a model prepared for this instance's replicas."""

import os
import warnings
from dataclasses import dataclass

import numpy as np
from popdist._arrays import Array

from popart import _optimizers, _options
from popart._data_flow import (
    DataFlow,
    PyStepIO,
    PyWeightsIO,
    reservedGradientPrefix,
    reservedUpdatedVarPrefix,
)
from popart._devices import DeviceInfo
from popart._enums import IrSerializationFormat, ReductionType, VirtualGraphMode
from popart._errors import popart_exception
from popart._model import Model, Source
from popart._options import SessionOptions
from popart._patterns import Patterns
from popart._ports import Port
from popart._tensors import InputShapeInfo, TensorInfo, lent, received
from popart._weights import HostWeights
from popdist import _core, _job


@dataclass(slots=True)
class Request:
    """A session as the native module takes it."""

    input_shapes: list[list[int]]
    batches_per_step: int
    accumulation: int
    anchors: list[tuple[str, str, str, int]]
    objective: tuple[str, _optimizers.Request] | None
    local_replicas: int
    threads: int
    isa: str | None
    stochastic_rounding: bool
    takes_mean: bool
    ipus_per_replica: int
    split_ratios: list[float]


class Session:
    """What both kinds of session have."""

    __slots__ = (
        "_anchors",
        "_device_is_host",
        "_host",
        "_inputs",
        "_model",
        "_native",
        "_seed",
        "_shapes",
        "accumulationFactor",
        "dataFlow",
        "replicationFactor",
    )

    def __init__(
        self,
        source: Source,
        flow: DataFlow,
        device: DeviceInfo,
        shapes: InputShapeInfo | None,
        options: SessionOptions,
        objective: tuple[str, _optimizers.Optimizer] | None,
    ) -> None:
        _options.check(options)
        replicas = options.getGlobalReplicationFactor()
        self.dataFlow, self._seed = flow, 0
        self.replicationFactor = options.replicatedGraphCount
        self.accumulationFactor = options.accumulationFactor
        model = self._model = Model(source, replicas, warns=objective is not None)
        self._shapes = model.input_shapes(shapes)

        anchors = [
            (*_split(name), flow.art(name).id().name, flow.art(name).rp())
            for name in flow.anchors()
        ]
        # Every weight is a result too, so that the session holds those that nothing else needs.
        weights = model.native.weight_names
        results = [*(anchor[0] for anchor in anchors), *(objective or ())[:1], *weights]
        needed = model.native.with_outputs(list(dict.fromkeys(results)))
        request = Request(
            input_shapes=self._shapes,
            batches_per_step=flow.batchesPerStep(),
            accumulation=options.accumulationFactor,
            anchors=anchors,
            objective=objective and (objective[0], self._describe(objective[1])),
            local_replicas=options.replicatedGraphCount,
            threads=int(os.environ.get("POPRUN_THREADS") or len(os.sched_getaffinity(0))),
            isa=os.environ.get("POPRUN_ISA") or None,
            stochastic_rounding=options.enableStochasticRounding,
            takes_mean=options.accumulationAndReplicationReductionType is ReductionType.Mean,
            ipus_per_replica=_place(needed, model, device, options),
            split_ratios=list(options.virtualGraphSplitRatios),
        )
        job = _communicator(options, is_training=objective is not None)
        # Inference needs the other instances only to know which groups its replicas are in.
        self._native = _core.Session(
            needed, request, job if objective or model.has_groups else None
        )
        self._host = HostWeights(self._device_weights(), model.annotation, replicas)
        self._device_is_host = True

        counts = (flow.batchesPerStep(), options.accumulationFactor, options.replicatedGraphCount)
        leading = [count for count in counts if count != 1]
        self._inputs = {
            name: Port(name, np.dtype(dtype), (*leading, *shape), tuple(shape[1:]))
            for (name, dtype, _), shape in zip(model.native.inputs, self._shapes, strict=True)
        }
        described = zip(flow.anchors(), self._native.describe_anchors(), strict=True)
        self._anchors = {
            name: (index, Port(name, np.dtype(dtype), tuple(shape)))
            for index, (name, (dtype, shape)) in enumerate(described)
        }

    def _describe(self, optimizer: _optimizers.Optimizer) -> _optimizers.Request:
        return optimizer._request(self._model.native.weight_names, self._model.annotation.frozen)

    def _device_weights(self) -> dict[str, Array]:
        return {name: received(value) for name, value in self._native.weights().items()}

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """The session is ready as soon as it is made."""

    def initAnchorArrays(self) -> dict[str, Array]:
        return {name: np.zeros(port.shape, port.dtype) for name, (_, port) in self._anchors.items()}

    def run(self, stepio: PyStepIO, debugName: str = "") -> None:
        """Takes every batch of the inputs, and fills the anchors. Other threads run meanwhile."""
        try:
            inputs = {name: self._inputs[name].as_input(it) for name, it in stepio.inputs.items()}
            outputs = [(self._anchors[name], array) for name, array in stepio.outputs.items()]
        except KeyError as unknown:
            raise popart_exception(
                f"the session has no input or anchor {unknown}; its inputs are "
                f"{list(self._inputs)}, and its anchors {list(self._anchors)}"
            ) from None
        filled = {index: port.as_output(array) for (index, port), array in outputs}
        self._device_is_host = False
        self._native.run(
            [(name, memory) for name, (_, memory) in inputs.items()],
            [(index, memory) for index, (_, memory) in filled.items()],
        )

    def weightsFromHost(self) -> None:
        """Gives the device the host's weights. The optimizer's state stays as it is."""
        if not self._device_is_host:
            self._native.set_weights({name: lent(it) for name, it in self._host.values.items()})
        self._device_is_host = True

    def weightsToHost(self) -> None:
        """If any variable is grouped, every instance must call this."""
        self._host.values = self._device_weights()
        self._device_is_host = True

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fills the arrays from the host's weights."""
        for name, array in weightsIo.weights.items():
            self._host.read_into(name, array)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Replaces some of the host's weights."""
        checked = {name: self._host.checked(name, it) for name, it in weightsIo.weights.items()}
        self._host.values |= checked
        self._device_is_host = False

    def resetHostWeights(
        self,
        modelProtoOrFilename: Source,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Replaces the host's weights by those of a model."""
        other = Model(modelProtoOrFilename, self._host.replicas).native
        names = other.weight_names
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            names = [name for name in names if name in self._host.values]
        self.writeWeights(PyWeightsIO({name: received(other.weight(name)) for name in names}))

    def modelToHost(self, fn: str | os.PathLike[str]) -> None:
        """Writes an ONNX file with the device's weights, and without the optimizer's state."""
        self.weightsToHost()
        self._model.native.save(fn, {name: lent(it) for name, it in self._host.values.items()})

    def getInfo(self, tensorId: str) -> TensorInfo:
        return TensorInfo(*self._model.native.describe(_split(tensorId)[0], self._shapes))

    def setRandomSeed(self, seedValue: int) -> None:
        """Seeds dropout and stochastic rounding. Every instance must give the same seed."""
        self._native.set_seed(seedValue)
        self._seed = seedValue

    def getRandomSeed(self) -> int:
        return self._seed

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        """The forward ops and the IPU of each."""
        return self._native.plan()


class InferenceSession(Session):
    __slots__ = ()

    def __init__(
        self,
        fnModel: Source,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, userOptions or SessionOptions(), None
        )


class TrainingSession(Session):
    __slots__ = ()

    def __init__(
        self,
        fnModel: Source,
        dataFlow: DataFlow,
        loss: str,
        optimizer: _optimizers.Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        options = userOptions or SessionOptions()
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, options, (loss, optimizer))

    def updateOptimizerFromHost(self, optimizer: _optimizers.Optimizer) -> None:
        """Changes the settings and keeps the state, so the optimizer must be of the same kind."""
        self._native.update_optimizer(self._describe(optimizer))


def _split(anchor: str) -> tuple[str, str]:
    """The tensor that an anchor names, and which of its values."""
    for prefix, value in [
        (reservedGradientPrefix(), "gradient"),
        (reservedUpdatedVarPrefix(), "updated"),
    ]:
        if anchor.startswith(prefix):
            return anchor.removeprefix(prefix), value
    return anchor, "value"


def _place(needed: _core.Model, model: Model, device: DeviceInfo, options: SessionOptions) -> int:
    """Applies any placement by hand, and returns the count of stages."""
    if options.virtualGraphMode is VirtualGraphMode.Auto:
        return max(1, device.numIpus // options.replicatedGraphCount)
    ipus = model.annotation.ipus if options.virtualGraphMode is VirtualGraphMode.Manual else {}
    for output, ipu in ipus.items():
        needed.set_stage(output, ipu)
    return max(ipus.values(), default=0) + 1


def _communicator(options: SessionOptions, *, is_training: bool) -> _core.Communicator | None:
    """The job that the options describe, if they reach beyond this instance."""
    layout = _job.topology()
    if not options.enableDistributedReplicatedGraphs:
        if is_training and layout.num_instances > 1:
            warnings.warn(
                "each instance trains by itself: to train one model together, call "
                "popdist.popart.configureSessionOptions",
                stacklevel=4,
            )
        return None
    given = (
        options.globalReplicationFactor,
        options.replicatedGraphCount,
        options.globalReplicaOffset,
    )
    launched = (layout.num_total_replicas, layout.num_local_replicas, layout.replica_index_offset)
    if given != launched:
        raise popart_exception(
            f"the options give {given} as the replicas in all, those here and the first here, but "
            f"the job has {launched}: set them with popdist.popart.configureSessionOptions"
        )
    return _job.world()
