"""One file for each operation: the calls that it matches, its forward pass and its backward pass.

Importing a file registers its calls with the tracer.
"""

from . import (
    activations,
    arithmetic,
    attention,
    batch_norm,
    concatenation,
    convolution,
    dropout,
    embedding,
    layer_norm,
    losses,
    matmul,
    pooling,
    recurrent,
    reduction,
    softmax,
    views,
)
