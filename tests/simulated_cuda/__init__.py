"""A CUDA device simulated on the CPU, on which the tests marked ``cuda`` run where there is no GPU.

It runs the CPU's kernels, and so says nothing of CUDA's kernels, libraries or speed. It keeps CUDA's rules:

- It raises for mixed devices, and for whatever makes the host wait during a capture.
- A capture runs nothing, and a replay repeats the recorded kernels on the recorded memory.
- It reports what a GPU would let pass and get wrong: memory that two streams use in no fixed order, and a graph that
  is destroyed during a capture, is destroyed while another on its stream lives, or outlives its block.
"""

from .install import simulated_cuda, simulated_mps

__all__ = ["simulated_cuda", "simulated_mps"]
