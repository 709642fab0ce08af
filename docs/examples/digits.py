"""Trains a small network on scikit-learn's digits with AdaTrack, in plain NumPy."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import trackopt

EPOCHS = 40


def forward(params, images):
    hidden = np.maximum(images @ params["hidden"]["w"] + params["hidden"]["b"], 0)
    return hidden, hidden @ params["output"]["w"] + params["output"]["b"]


def loss_and_grads(params, images, labels):
    hidden, scores = forward(params, images)
    log_chances = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
    errors = (np.exp(log_chances) - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    back = errors @ params["output"]["w"].T * (hidden > 0)
    grads = {
        "hidden": {"w": images.T @ back, "b": back.sum(axis=0)},
        "output": {"w": hidden.T @ errors, "b": errors.sum(axis=0)},
    }
    return -log_chances[np.arange(len(labels)), labels].mean(), grads


def layer(random, inputs, outputs):
    return {
        "w": random.standard_normal((inputs, outputs), np.float32) / inputs**0.5,
        "b": np.zeros(outputs, np.float32),
    }


start, random = time.perf_counter(), np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
train_images, test_images, train_labels, test_labels = train_test_split(
    images.astype(np.float32) / 16, labels, test_size=0.25, random_state=0, stratify=labels
)
params = {"hidden": layer(random, 64, 128), "output": layer(random, 128, 10)}

opt = trackopt.AdaTrack(lr=3e-3, weight_decay=1e-4)
state = opt.init(params)
print(f"AdaTrack on NumPy. Path: {opt.backend(params)}")

for epoch in range(1, EPOCHS + 1):
    losses = []
    for batch in np.array_split(random.permutation(len(train_labels)), 42):
        loss, grads = loss_and_grads(params, train_images[batch], train_labels[batch])
        state, params = opt.step_inplace(state, params, grads)
        losses.append(loss)
    if epoch % 5 == 0:
        print(f"epoch {epoch:2}/{EPOCHS}  loss {np.mean(losses):.4f}")

accuracy = np.mean(forward(params, test_images)[1].argmax(axis=1) == test_labels)
print(f"{accuracy:.1%} of {len(test_labels)} held-out images are right, after {time.perf_counter() - start:.1f} s")
