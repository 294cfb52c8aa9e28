"""Writes the fixtures of `calls.rs`: how layers are called, shared and set up.

Run it as `make_fixtures.py` is run. With keras==3.3.3 it writes only `defaults_3.3.keras`.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from make_fixtures import FIXTURES, Build, randomise, save


def dictionaries(k: Any) -> Any:
    layers = k.layers
    a, b = k.Input((3,), name="a"), k.Input((3,), name="b")
    listed = k.Model([b, a], layers.Subtract()([b, a]))
    c, d = k.Input((3,), name="c"), k.Input((3,), name="d")
    keyed = k.Model({"d": d, "c": c}, {"z": layers.Subtract()([d, c]), "y": layers.ReLU()(c)})
    column = k.Input((3, 1))
    pool = k.Model(column, layers.Softmax()(column))
    x = k.Input((3,))
    y = listed({"a": x, "b": layers.Activation(tf.nn.gelu)(inputs=x)})
    both = keyed({"d": y, "c": x})
    return k.Model(x, layers.Concatenate()([both["z"], both["y"], layers.Flatten()(pool(x))]))


def shared(k: Any) -> Any:
    def stack(*layers: Any, name: str) -> Any:
        return k.Sequential([k.Input((3,)), *layers], name=name)

    outside, inside = (k.layers.Dense(3, "tanh", name=name) for name in ("outside", "inside"))
    deep = stack(inside, name="deep")
    x = k.Input((3,))
    middle = stack(outside, deep, inside, name="middle")
    return k.Model(x, deep(inside(middle(outside(x)))))


def held(k: Any) -> Any:
    layers = k.layers
    inner = [layers.Conv1D(3, 1), layers.BatchNormalization(), layers.Dropout(0.5)]
    x = k.Input((2, 3))
    y = k.Sequential([k.Input((2, 3)), *inner])(x, training=False)
    y = layers.BatchNormalization(axis=1, scale=False)(y, training=False)
    return k.Model(x, layers.Dropout(0.5)(y, training=False))


def called(name: str, **arguments: Any) -> Build:
    def build(k: Any) -> Any:
        x = k.Input((2, 3))
        mask = k.Input((2, 3) if name == "Softmax" else (2,), dtype="bool")
        layer = getattr(k.layers, name)()
        return (
            k.Model(x, layer(x, **arguments))
            if arguments
            else k.Model([x, mask], layer(x, mask=mask))
        )

    return build


def settings(k: Any) -> Any:
    def gelu(x: Any) -> Any:
        return 2 * x

    def hard_swish(x: Any) -> Any:
        return 3 * x

    class Dense(k.layers.Dense):
        def call(self, inputs: Any) -> Any:
            return -super().call(inputs)

    class Flatten(k.layers.Flatten):
        def get_config(self) -> dict[str, Any]:
            return {**super().get_config(), "backwards": True}

    layers = [k.layers.Activation(gelu), k.layers.Activation(hard_swish), Dense(2)]
    layers += [k.layers.Rescaling([[1.0], [2.0]]), k.layers.Activation("linear", dtype="int32")]
    if k is keras:
        layers += [k.layers.Activation(k.ops.gelu)]
    return k.Sequential([k.Input((2, 2)), *layers, Flatten()])


def save_refused(name: str, build: Build) -> None:
    for version, k in [(3, keras), (2, tf_keras)]:
        for extension in ["h5", "keras"]:
            build(k).save(FIXTURES / f"{name}_{version}.{extension}")


def save_adapted() -> None:
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, lora_rank=1)])
    randomise(model)
    x = np.random.default_rng(1).random((5, 3), np.float32)
    np.savez(FIXTURES / "lora.npz", x=x, output_0=model(x))
    for extension in ["h5", "keras"]:
        model.save(FIXTURES / f"lora_3.{extension}")
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.quantize("int8")
    model.save(FIXTURES / "quantized_3.keras")


def save_defaults() -> None:
    x = keras.Input((2, 2, 1))
    y = keras.layers.Dropout(0.5)(keras.layers.RandomFlip()(x))
    keras.Model(x, y).save(FIXTURES / "defaults_3.3.keras")
    images = np.ones((5, 2, 2, 1), np.float32)
    np.savez(FIXTURES / "defaults.npz", x=images, output_0=keras.Model(x, y).predict(images))


if __name__ == "__main__":
    if keras.__version__ == "3.3.3":
        save_defaults()
    else:
        for network in [dictionaries, shared, held]:
            save(network.__name__, network)
        save_refused("softmax_mask", called("Softmax"))
        save_refused("pool_mask", called("GlobalAveragePooling1D"))
        save_refused("training", called("BatchNormalization", training=True))
        save_refused("settings", settings)
        save_adapted()
