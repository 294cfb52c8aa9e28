"""Writes fixtures/ with real Keras 2 and 3: pip install tensorflow-cpu tf-keras.

Each network is saved by both, as .h5 and as .keras, with the same weights. NETWORK.npz holds its
inputs and the outputs that Keras 3 gives; Keras 2 must agree.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tf_keras

FIXTURES = Path(__file__).parent / "fixtures"
Build = Callable[[Any], Any]


def classifier(start: str) -> Build:
    def build(k: Any) -> Any:
        shape = (8, 8, 3)
        first = {"input_shape": shape} if start == "shape" else {}
        layers = [
            k.layers.Conv2D(4, 3, activation="relu", **first),
            k.layers.MaxPooling2D(),
            k.layers.Flatten(),
            k.layers.Dense(10, activation="softmax"),
        ]
        model = k.Sequential([k.Input(shape), *layers] if start == "input" else layers)
        model.build((None, *shape))
        return model

    return build


def images(k: Any) -> Any:
    layers = k.layers
    image = k.Input((9, 10, 3), name="image")
    x = layers.Rescaling([2.0, 1.0, 0.5], offset=-1.0)(image)
    x = layers.ZeroPadding2D(((1, 0), (2, 1)))(layers.RandomFlip()(x))
    x = layers.Conv2D(4, (3, 2), strides=2, padding="same", use_bias=False)(x)
    x = layers.ReLU(max_value=0.7)(layers.BatchNormalization()(x))
    a = layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="swish")(x)
    b = layers.SeparableConv2D(8, 2, padding="same", dilation_rate=2, depth_multiplier=3)(x)
    c = layers.Conv2D(6, 1, groups=2, activation="elu")(x)
    gate = layers.GlobalAveragePooling2D(keepdims=True)(a)
    x = layers.Concatenate()([layers.Multiply()([layers.Add()([a, b]), gate]), c])
    pools = [pool(3, 2, "same")(x) for pool in (layers.AveragePooling2D, layers.MaxPooling2D)]
    x = layers.Cropping2D(((1, 0), (0, 1)))(layers.Concatenate(axis=1)(pools))
    peaks = layers.GlobalMaxPooling2D()(x)
    x = layers.Dense(3)(layers.Softmax()(layers.SpatialDropout2D(0.3)(x)))
    x = layers.Flatten()(layers.Permute((2, 1))(layers.Reshape((-1, 9))(x)))
    x = layers.Dropout(0.5)(layers.Concatenate()([x, peaks]))
    return k.Model(image, layers.Dense(5)(layers.BatchNormalization(scale=False)(x)))


def nested(k: Any) -> Any:
    layers = k.layers
    inner = k.Input((4,))
    twice = layers.Dense(4, activation="tanh")
    tower = k.Model(inner, twice(layers.BatchNormalization()(twice(inner))))
    stack = k.Sequential([k.Input((4,)), tower, layers.Dense(4), layers.LeakyReLU(0.2)])
    left, right = k.Input((4,), name="left"), k.Input((6, 2), name="right")
    x = layers.Conv1D(4, 3, padding="causal")(layers.ZeroPadding1D(1)(right))
    x = layers.GlobalAveragePooling1D()(layers.MaxPooling1D()(x))
    x = layers.LayerNormalization()(layers.Subtract()([stack(left), stack(x)]))
    names = ["selu", "gelu", "softplus", "softsign", "sigmoid", "exponential", "mish"]
    activations = layers.Average()([layers.Activation(name)(x) for name in names])
    again = k.Input((4,))
    head = k.Model(again, layers.Dense(4)(again), name="head")
    return k.Model([left, right], [layers.Dense(2)(x), activations, head(head(x))])


def binary(k: Any) -> Any:
    scale = k.layers.Normalization()
    scale.adapt(np.arange(12, dtype=np.float32).reshape(4, 3) ** 2 / 100)
    return k.Sequential([k.Input((3,)), scale, k.layers.Dense(1, activation="sigmoid")])


def decoder(k: Any) -> Any:
    layers = k.layers
    image = k.Input((3, 4, 2))
    x = layers.Conv2DTranspose(4, (3, 1), strides=2, padding="same", activation="tanh")(image)
    x = layers.UpSampling2D((1, 2))(layers.GroupNormalization(2)(x))
    x = layers.Conv2DTranspose(2, (2, 3), strides=(3, 1))(layers.Resizing(5, 7)(x))
    x = layers.Resizing(4, 6, "nearest")(layers.UpSampling2D(interpolation="bilinear")(x))
    x = layers.GroupNormalization(-1, center=False)(x)
    y = -(((2.0 - x * 3 + abs(x)) / 4.5) ** 2)
    return k.Model(image, 1 / (1 - y) * np.array([1, 2], np.float32) - y / (x * x + 1))


def sequences(k: Any) -> Any:
    layers = k.layers
    tokens = k.Input((4,), dtype="int32")
    x = layers.UpSampling1D()(layers.Embedding(7, 3)(tokens))
    x = layers.Conv1DTranspose(3, 2, padding="same")(x)
    x = layers.Bidirectional(layers.LSTM(2, return_sequences=True, dropout=0.2))(x)
    x = layers.GRU(3, "relu", return_sequences=True, go_backwards=True, reset_after=False)(x)
    x = layers.EinsumDense("abc,cde->abde", (None, 2, 2), "tanh", bias_axes="d")(x)
    x = layers.Reshape((-1, 4))(x)
    last = layers.Bidirectional(layers.GRU(2), merge_mode="ave")(x)
    return k.Model(tokens, [x, last, layers.LSTM(2, use_bias=False)(x)])


def only_in_keras_3(k: Any) -> Any:
    rows = k.Input((3, 4))
    x = k.ops.sin(k.layers.RMSNormalization()(rows)) + k.ops.cos(k.ops.square(rows))
    x = k.ops.maximum(k.ops.log(k.ops.sqrt(k.ops.exp(k.ops.tanh(x)))), 0.3)
    return k.Model(rows, k.layers.LSTM(2, recurrent_activation="hard_sigmoid")(x))


def unsupported(k: Any) -> Any:
    last = k.layers.Dense(2, activation="hard_shrink")
    return k.Sequential([k.Input((3, 2)), k.layers.SimpleRNN(2), k.layers.RepeatVector(2), last])


def randomise(model: Any) -> None:
    generator = np.random.default_rng(0)
    for weight in dict((id(weight), weight) for weight in weights_of(model)).values():
        low = 0.5 if "variance" in weight.name else -0.8
        weight.assign(generator.uniform(low, 0.8, weight.shape).astype(np.float32))


def weights_of(layer: Any) -> list[Any]:
    """The weights layer by layer, an order that both versions share."""
    if hasattr(layer, "layers"):
        layers = sorted(layer.layers, key=lambda inner: inner.name)
        return [weight for inner in layers for weight in weights_of(inner)]
    return [] if type(layer).__name__ == "Normalization" else list(layer.weights)


def save(name: str, build: Build, suffix: str = "", versions: int = 2) -> None:
    expected = None
    for version, k in [(3, keras), (2, tf_keras)][:versions]:
        k.backend.clear_session()
        model = build(k)
        randomise(model)
        generator = np.random.default_rng(1)
        inputs = [generator.random((5, *x.shape[1:]), np.float32) for x in model.inputs]
        inputs = [
            (7 * x).astype(np.int32) if port.dtype == "int32" else x
            for x, port in zip(inputs, model.inputs, strict=True)
        ]
        outputs = model(inputs if len(inputs) > 1 else inputs[0], training=False)
        outputs = [np.asarray(y) for y in (outputs if isinstance(outputs, list) else [outputs])]
        if expected is None:
            expected = outputs
            names = [x.name for x in model.inputs] if len(inputs) > 1 else ["x"]
            arrays = dict(zip(names, inputs, strict=True)) | {
                f"output_{i}": y for i, y in enumerate(outputs)
            }
            np.savez(FIXTURES / f"{name}.npz", **arrays)
        for ours, theirs in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
        for extension in ["h5", "keras"]:
            model.save(FIXTURES / f"{name}{suffix}_{version}.{extension}")


if __name__ == "__main__":
    for start in ["input", "shape", "built"]:
        save("classifier", classifier(start), f"_{start}")
    for network in [images, nested, binary, decoder, sequences]:
        save(network.__name__, network)
    save("newer", only_in_keras_3, versions=1)
    small = [tf_keras.layers.MaxPooling2D(8), tf_keras.layers.Flatten()]
    cifar = tf_keras.Sequential([tf_keras.Input((32, 32, 3)), *small, tf_keras.layers.Dense(10)])
    randomise(cifar)
    cifar.save(FIXTURES / "cifar_2.h5")
    rescaling = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.Rescaling(1 / 255)])
    rescaling.save(FIXTURES / "rescaling_3.keras")
    unsupported(keras).save(FIXTURES / "unsupported.h5")
    classifier("input")(keras).save_weights(FIXTURES / "only.weights.h5")
