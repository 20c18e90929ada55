"""The CPU kernel. Its routines are Python functions that emit vector code (see ``emit``), which Numba compiles."""

from __future__ import annotations

from ..._utils.refusal import UnsupportedByEngine


def check_numba() -> None:
    """Refuse to run the kernel where Numba cannot compile it."""
    try:
        import numba
    except (ImportError, OSError) as error:  # such as a NumPy that is too new for it
        raise UnsupportedByEngine(f"Numba cannot be loaded ({error})") from error
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise UnsupportedByEngine("NUMBA_DISABLE_JIT is set, which keeps Numba from compiling the fused kernel")
