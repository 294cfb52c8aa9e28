"""Saves a model and a test set, and prints how many of 10,000, and of 9,984, Keras gets right."""

import keras
import numpy as np

keras.utils.set_random_seed(0)
images = np.random.randint(0, 256, (10_000, 8, 8, 3), np.uint8)
labels = np.random.randint(0, 10, (10_000, 1), np.uint8)
layers = [keras.layers.Conv2D(4, 3), keras.layers.Flatten(), keras.layers.Dense(10, "softmax")]
model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
model.save("saved_model.h5")
np.savez("test.npz", x_test=images, y_test=labels)
right = model.predict(images.astype(np.float32) / 255, verbose=0).argmax(1) == labels[:, 0]
print(right.sum(), right[:9984].sum())
