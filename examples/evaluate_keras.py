"""Evaluates a Keras classifier with stock Keras, sharded over the instances of a job.

    poprun-rs --num-instances 2 --num-replicas 8 python evaluate_keras.py saved_model.h5 test.npz

The .npz file holds `x_test` and `y_test`, as `keras.datasets` returns them. Every sample counts
once. `--drop-remainder` shards as a tf.data script does, and prints how the data divides.
"""

import argparse

import keras  # type: ignore[import-not-found, unused-ignore]
import numpy as np
from popdist.shard import DropRemainder, evaluation_shard

import popdist


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--drop-remainder", action="store_true")
    arguments = parser.parse_args()
    speaks = popdist.getInstanceIndex() == 0

    with np.load(arguments.data) as data:
        images, labels = data["x_test"], data["y_test"].reshape(-1)
    if arguments.drop_remainder:
        plan = DropRemainder(len(labels), arguments.batch_size)
        shard = plan.samples
        if speaks:
            print(plan)
    else:
        shard = evaluation_shard(len(labels))

    model = keras.models.load_model(arguments.model, compile=False)
    scale = 255 if images.dtype == np.uint8 else 1
    correct = 0
    for start in range(0, len(shard), arguments.batch_size):
        rows = shard[start : start + arguments.batch_size]
        scores = model.predict_on_batch(images[rows].astype(np.float32) / scale)
        correct += int((scores.argmax(axis=1) == labels[rows]).sum())

    # Counts are summed, since a mean of accuracies would be wrong for shards of unequal length.
    correct, scored = popdist.all_reduce(np.array([correct, len(shard)]))
    if speaks:
        print(f"{correct} of {scored} correct ({correct / max(scored, 1):.2%})")
        print(f"{len(labels) - scored} samples went unscored")


if __name__ == "__main__":
    main()
