"""What the compiler reports of the fused engine's GPU kernel. It needs no GPU: python -m benchmarks.gpu_kernel"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from bvd_torch.fused.chain import Chain, Layer
from bvd_torch.fused.kernel import Recipe
from bvd_torch.fused.triton import compiler
from bvd_torch.fused.triton.tiling import Spec
from tests.fused.triton_simulator import absent_gpu, triton

ARCHITECTURES = (80, 90)


def net(widths: list[int], optimizer: str, activation: str = "relu", dropout: float = 0, clip: Any = None) -> Spec:
    *hidden, last = (Layer(*pair, f"{i}.weight", f"{i}.bias") for i, pair in enumerate(pairwise(widths)))
    chain = Chain((*(replace(layer, activation=activation, dropout=dropout) for layer in hidden), last))
    recipe = Recipe(torch.float32, tuple((name, 0) for name in chain.parameters), 1, optimizer, clip)
    return Spec(chain, recipe, "cross_entropy", batch_size=100)


NETS = {
    "SGD": [net([40, width, width, 10], "sgd") for width in (16, 32, 64)] + [net([40, 64, 64, 64, 10], "sgd")],
    "Adam": [
        net(widths, "adam") for widths in ([40, 16, 16, 10], [64, 32, 10], [40, 64, 64, 10], [40, 64, 64, 64, 10])
    ],
    "Adam, GELU, dropout, clipping": [net([40, 64, 64, 10], "adam", "gelu", 0.1, clip=1.0)],
}


def report(spec: Spec, architecture: int) -> list[int]:
    with absent_gpu(architecture):
        tiling = compiler.choose_tiling(spec, torch.device("cpu"))
        used = compiler.resources(tiling, spec.recipe.dtype, triton.runtime.driver.active.get_current_target())
    return [tiling.rows, used.registers, used.spilled, used.shared // 1024]


def main() -> None:
    print(f"Triton {triton.__version__}; each cell is {' / '.join(f'sm_{number}' for number in ARCHITECTURES)}.\n")
    print("| Widths | Training | Rows of a part | Registers | Spilled bytes | Shared KiB |")
    print("|---|---|---|---|---|---|")
    for training, specs in NETS.items():
        for spec in specs:
            widths = "-".join(map(str, [spec.chain.layers[0].inputs, *(layer.outputs for layer in spec.chain.layers)]))
            columns = zip(*(report(spec, architecture) for architecture in ARCHITECTURES), strict=True)
            cells = [" / ".join(map(str, column)) for column in columns]
            print(f"| {widths} | {training} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
