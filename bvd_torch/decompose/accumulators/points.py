"""All members, a batch of points at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .. import inputs
from ..prepared import Kind
from ..spec import get_loss
from ..stats.jackknife import MemberSums, NoErrorBar, member_sums
from ..terms import Decomposition, average
from .state import read_settings, state_of

_OPTIONS = ("soft", "definition", "from_logits", "groups", "unbiased", "validate")


class PointAccumulator:
    """Gives what ``decomposition`` would on all the batches together, with every error bar.

    It keeps a few numbers for each point and each member, and no predictions or gradients. ``options`` go to
    the function. ``error_bars=False`` leaves out the error bars over members, which are most of an update's
    time and make it wait for the device.

    >>> accumulator = PointAccumulator("zero_one")
    >>> accumulator.update([[0], [0], [1]], [1])
    >>> accumulator.update([[2], [2], [2]], [2])
    >>> accumulator.compute()
    zero-one loss 0.3333 = bias 0.1667 + variance 0.1667 + noise 0 (the bias includes the noise)
    """

    def __init__(self, decomposition: Any, *, error_bars: bool = True, **options: Any) -> None:
        self._spec = get_loss(decomposition)
        self._options = options
        self._settings = read_settings("PointAccumulator", self._spec, options, _OPTIONS) | {"error_bars": error_bars}
        self.reset()

    def reset(self) -> None:
        self._batches: list[dict[str, torch.Tensor]] = []
        self._layout: dict[str, Any] | None = None
        self._sums: MemberSums | str | None = None

    @torch.no_grad()
    def update(self, predictions: Any, target: Any = None, *, weights: Any = None, **truth: Any) -> None:
        """Add ``(members, batch, ...)``. ``truth`` is this batch's ``noise``, ``repeats`` or ``member_targets``."""
        if unknown := set(truth) - {"noise", "repeats", "member_targets"}:
            raise ValueError(f"update takes weights, noise, repeats and member_targets, not {sorted(unknown)}")
        prepared, validate = (
            self._spec.prepare(predictions, target, **self._options, **truth),
            self._settings["validate"],
        )
        terms, values = prepared.terms(validate), inputs.point_weights(weights, prepared.predictions, validate)
        values = torch.ones_like(terms["loss"]) if values is None else values.clone()
        sums: MemberSums | str = "this accumulator has error_bars=False, so it has them only over='points'"
        try:
            sums = member_sums(prepared, values) if self._settings["error_bars"] else sums
        except NoErrorBar as refusal:
            sums = str(refusal)
        shape = prepared.predictions.shape
        layout = {"members": shape[0], "outputs": list(shape[2:]), "terms": sorted(terms), "kind": vars(prepared.kind)}
        self._add(layout, [terms | {"weights": values}], sums)

    def _add(self, layout: dict[str, Any], batches: list[dict[str, torch.Tensor]], sums: MemberSums | str) -> None:
        for key, ours in (self._layout or {}).items():
            if layout[key] != ours:
                what = key if key in ("members", "outputs") else "kind of target"
                raise ValueError(f"every batch must have the same {what}, but one has {layout[key]} after {ours}")
        device = (self._batches or batches)[0]["loss"].device
        self._batches += [{name: values.to(device) for name, values in batch.items()} for batch in batches]
        self._sums = self._sums + sums if isinstance(self._sums, MemberSums) and isinstance(sums, MemberSums) else sums
        self._layout = layout

    def _joined(self) -> dict[str, torch.Tensor]:
        return {name: torch.cat([batch[name] for batch in self._batches]) for name in self._batches[0]}

    def compute(self) -> Decomposition:
        if self._layout is None or self._sums is None:
            raise ValueError("there are no points yet; call update first")
        terms = self._joined()
        weights = terms.pop("weights")
        if self._settings["validate"] and not weights.any():
            raise ValueError("weights must not all be 0")
        return average(Kind(**self._layout["kind"]), terms, weights, self._sums)

    def merge(self, other: PointAccumulator | Mapping[str, Any]) -> PointAccumulator:
        """Add the points of another accumulator over the same members, or of its ``state_dict``."""
        state = state_of(other, self._settings)
        if state["layout"] is not None:
            sums = state["sums"] if isinstance(state["sums"], str) else MemberSums(**state["sums"])
            self._add(state["layout"], [state["points"]], sums)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Tensors on the host and plain values, which ``torch.load(weights_only=True)`` can read."""
        points = {name: values.cpu() for name, values in self._joined().items()} if self._batches else None
        sums = dict(vars(self._sums)) if isinstance(self._sums, MemberSums) else self._sums
        return {"settings": dict(self._settings), "layout": self._layout, "points": points, "sums": sums}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state_of(state, self._settings)
        self.reset()
        self.merge(state)
