"""The CPU kernel. Its routines are Python functions that emit vector code (see ``emit``), which Numba compiles."""

from __future__ import annotations


def why_not() -> str | None:
    """Why the kernel cannot run here."""
    try:
        import numba
    except (ImportError, OSError) as error:  # such as a NumPy that is too new for it
        return f"Numba cannot be loaded ({error})"
    return "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else None  # type: ignore[attr-defined]
