"""The losses and their gradients, for one vector of rows.

Matrices here are ``(outputs, rows)``, so a softmax over a few classes needs no work across lanes, and a class is only
ever compared, never used as an index.
"""

from __future__ import annotations

from . import functions
from .emit import Variable, loop
from .matrices import Matrix
from .values import Value, at_least, real, splat, where


def loss_of_rows(name: str, z: Matrix, labels: Matrix, gradient: Matrix, outputs: Value, weight: Value) -> Value:
    """Each row's loss. Its gradient, times ``weight``, is stored."""
    if name == "cross_entropy":
        return _cross_entropy(z, labels.load(0), gradient, outputs, weight)
    total = Variable(splat(0))
    if name == "gaussian_nll":
        means = outputs // 2
        for k in loop(means):
            error = z.load(k) - labels.load(k)
            log_variance = z.load(means + k)
            scaled = error * functions.exp(-log_variance)
            total.value += 0.5 * (log_variance + error * scaled)
            gradient.store(k, 0, weight * scaled)
            gradient.store(means + k, 0, weight * 0.5 * (1 - error * scaled))
        return total.value
    for k in loop(outputs):
        value, derivative = _of_one_output(name, z.load(k), labels.load(k))
        total.value += value
        gradient.store(k, 0, weight * derivative)
    return total.value


def _of_one_output(name: str, z: Value, y: Value) -> tuple[Value, Value]:
    match name:
        case "squared":
            return (z - y) * (z - y), 2 * (z - y)
        case "binary_cross_entropy":
            return functions.softplus(z) - y * z, functions.sigmoid(z) - y
        case "poisson":
            rate = functions.exp(z)
            return rate - y * z, rate - y
    raise NotImplementedError(name)


def _cross_entropy(z: Matrix, label: Value, gradient: Matrix, classes: Value, weight: Value) -> Value:
    largest = Variable(z.load(0))
    for c in loop(classes, start=1):
        largest.value = at_least(z.load(c), largest.value)
    total = Variable(splat(0))
    of_label = Variable(splat(0))
    for c in loop(classes):
        shifted = z.load(c) - largest.value
        of_label.value = where(label.equals(c.to(real())), shifted, of_label.value)
        power = functions.exp(shifted)
        total.value += power
        gradient.store(c, 0, power)
    inverse = 1 / total.value
    for c in loop(classes):
        probability = gradient.load(c) * inverse
        gradient.store(c, 0, weight * where(label.equals(c.to(real())), probability - 1, probability))
    return functions.log(total.value) - of_label.value
