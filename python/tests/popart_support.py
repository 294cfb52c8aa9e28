"""Short ways to run a `popart` model."""

import numpy as np
import popart

GRADIENT = popart.reservedGradientPrefix()


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def options(replicas=1, accumulation=1, **others):
    return popart.SessionOptions(
        enableReplicatedGraphs=True,
        replicatedGraphCount=replicas,
        enableGradientAccumulation=True,
        accumulationFactor=accumulation,
        **others,
    )


def session(model, anchors=(), loss=None, optimizer=None, batches=1, ipus=1, **arguments):
    """A session of a builder, a model's bytes or a path. It trains if there is a loss."""
    arguments |= {
        "fnModel": model.getModelProto() if isinstance(model, popart.Builder) else model,
        "dataFlow": popart.DataFlow(batches, anchors),
        "deviceInfo": popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus}),
    }
    if loss is None:
        return popart.InferenceSession(**arguments)
    return popart.TrainingSession(
        loss=loss, optimizer=optimizer or popart.ConstSGD(0.1), **arguments
    )


def run(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weight(session, name, like):
    value = np.empty_like(like)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: value}))
    return value
