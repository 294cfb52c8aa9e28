"""Trains a small classifier through PopART's API, to the same weights on any layout.

    poprun-rs --num-instances 1 --num-replicas 4 python examples/popart_training.py
    poprun-rs --num-instances 2 --num-replicas 4 python examples/popart_training.py

`classifier_loop.rs` is the same loop in Rust. An argument sets the number of steps.
"""

import hashlib
import sys
import time

import numpy as np
import popart
import popdist.popart
from numpy.typing import NDArray

import popdist

SAMPLES, FEATURES, HIDDEN, CLASSES, BATCH_SIZE = 4096, 784, 512, 10, 32


def noise(*shape: int) -> NDArray[np.float32]:
    """Numbers from -0.5 to 0.5 that are the same on every instance."""
    index = np.arange(np.prod(shape), dtype=np.uint64)
    residues = (index * index % 65521).astype(np.float32)
    return np.asarray(residues / 65521 - 0.5, np.float32).reshape(shape)


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    samples = noise(SAMPLES, FEATURES)
    classes = samples[:, :CLASSES].argmax(axis=1).astype(np.int32)

    builder = popart.Builder()
    x = builder.addInputTensor(popart.TensorInfo("FLOAT", [BATCH_SIZE, FEATURES]), "x")
    labels = builder.addInputTensor(popart.TensorInfo("INT32", [BATCH_SIZE]), "labels")
    weights = {"first": noise(FEATURES, HIDDEN) / 16, "last": noise(HIDDEN, CLASSES) / 16}
    first, last = (builder.addInitializedInputTensor(weights[name], name) for name in weights)
    hidden = builder.aiOnnx.relu([builder.aiOnnx.matmul([x, first])])
    probabilities = builder.aiOnnx.softmax([builder.aiOnnx.matmul([hidden, last])])
    loss = builder.aiGraphcore.nllloss([probabilities, labels])

    options = popart.SessionOptions()
    options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
    popdist.popart.configureSessionOptions(options)
    session = popart.TrainingSession(
        fnModel=builder.getModelProto(),
        dataFlow=popart.DataFlow(1, [loss]),
        loss=loss,
        optimizer=popart.Adam({"defaultLearningRate": (0.001, True)}),
        deviceInfo=popdist.popart.getDevice(),
        userOptions=options,
    )
    session.prepareDevice()
    session.weightsFromHost()
    anchors = session.initAnchorArrays()
    batch = np.empty((popdist.getNumLocalReplicas(), BATCH_SIZE, FEATURES), np.float32)
    answers = np.empty(batch.shape[:2], np.int32)
    step_io = popart.PyStepIO({x: batch, labels: answers}, anchors)

    # A replica's samples depend on the step and its own number, not on the instance that holds it.
    order = popdist.shard.TrainingOrder(SAMPLES, BATCH_SIZE, drop_remainder=True)
    started = time.perf_counter()
    for step in range(steps):
        rows = np.array(order.batches(step))
        # With the default mode, NumPy would fill a new array and then copy that.
        samples.take(rows, axis=0, out=batch, mode="clip")
        classes.take(rows, out=answers, mode="clip")
        session.run(step_io)
    speed = steps * order.samples_in_step(0) / (time.perf_counter() - started)

    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(weights))
    if popdist.getInstanceIndex() == 0:
        digest = hashlib.sha256(b"".join(value.tobytes() for value in weights.values()))
        print(f"{speed:.0f} samples/s, loss {anchors[loss].flat[0]:.4f}")
        print("weights_sha256", digest.hexdigest())


if __name__ == "__main__":
    main()
