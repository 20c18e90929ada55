"""A run's members as an ensemble: one module that can be deployed, and its loss as a function of its size."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from .._utils.arguments import check_choice, check_int
from .._utils.calling import invoke, output_tensor
from ..data import columns
from ..data.eval_sets import Preprocessing
from ..data.features import map_inputs, tensors_in
from ..decompose import ensembles
from ..decompose.inputs import as_tensor
from ..decompose.prepared import GIVEN_POOL
from ..decompose.spec import LossSpec, Predictions, all_losses, predicted_means
from ..decompose.stats.groups import Crossing
from ..decompose.stats.jackknife import NoErrorBar
from ..decompose.terms import Decomposition
from ..plans import FACTORS
from .analysis import decompose, loss_of
from .plots import MOST_MARKERS, SERIES, Z_95, Size, finish_panel, new_panels
from .record import Record, check_known_outputs, has_logits, has_votes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

NEEDS_MODULES = (
    "needs the trained modules of a Net or Custom, but this run has none; give measure or sweep keep_modules=True. "
    "They are kept for the end of training, not for earlier checkpoints"
)
_SEED = FACTORS.index("seed")

# By the prefix of their columns: the gain at each point (k, points), and the members' part of the loss's variance (k,).
_Curves = dict[str, tuple[Tensor, Tensor]]


def ensemble(run: Record, members: int | Iterable[int] | None = None) -> Ensemble:
    """Return one module that maps a batch to the members' mean probabilities, or in regression their mean values.

    It takes inputs as ``Data`` did, such as uint8 images, and normalises them itself. It is a frozen copy, on the
    CPU and in evaluation mode. ``torch.export`` turns it into a program that runs without this package. For a
    table, that program takes the encoded tensor, and the module's ``encoding`` says how to make it.

    Args:
        members: their numbers, or how many of the first to take. By default all.
    """
    if run.modules is None:
        raise ValueError(f"an ensemble {NEEDS_MODULES}")
    if run.settings["learner"]["type"] == "Aggregated":
        raise ValueError("an Aggregated member is an ensemble already; keep the modules of its learner instead")
    check_known_outputs(run)
    if not isinstance(members, Iterable):
        members = range(run.members if members is None else check_int(members, "members"))
    chosen = [check_int(member, "a member's number", least=0) for member in members]
    if not chosen or max(chosen) >= run.members:
        raise ValueError(f"members must be some of the run's {run.members}, numbered from 0, not {chosen!r:.80}")
    return Ensemble(run, [copy.deepcopy(run.modules[member]) for member in chosen])


class Ensemble(nn.Module):
    """An ensemble maps a batch, in the form that ``Data`` took it, to the members' mean probabilities or mean values.

    Attributes:
        members: the trained modules.
        encoding: for a table, how its columns become inputs, as a list that ``json.dump`` takes. Otherwise None.
    """

    scale: Tensor
    shift: Tensor

    def __init__(self, run: Record, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.output = run.output
        self.shape = tuple(run.outputs.shape[2:])  # of a member's outputs for one row, with the classes last
        self.class_dim = run._class_dim
        self.encoding = _encoding_of(run._preprocessing)
        normalization = run._normalization
        self.takes_pixels = normalization is not None
        dtype = next((own.dtype for own in self.parameters() if own.is_floating_point()), torch.float32)
        pair = ((0.0,), (1.0,)) if normalization is None else (normalization.mean, normalization.std)
        mean, std = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in pair)
        self.register_buffer("scale", (1 / (255 * std)).to(dtype))
        self.register_buffer("shift", (-mean / std).to(dtype))
        self.eval().requires_grad_(False)
        for parameter in self.parameters():  # torch.export.save mistakes channels-last weights for parts of a tensor
            parameter.data = parameter.data.contiguous()

    def forward(self, x: Any) -> Tensor:
        if columns.is_frame(x):
            x = self.encode(x).to(self.scale.device)
        elif not isinstance(x, Tensor | dict):
            x = as_tensor(x, "x").to(self.scale.device)
        x = map_inputs(lambda tensor: self._prepare(tensor, isinstance(x, dict)), x)
        rows = tensors_in(x)[0].shape[0]
        # A member may overwrite its input.
        means = [self._mean(output_tensor(invoke(member, map_inputs(torch.clone, x))), rows) for member in self.members]
        return torch.stack(means).mean(0)

    def encode(self, frame: Any) -> Tensor:
        """Turn a data frame into the tensor that this module takes once it is exported."""
        import pandas as pd

        if self.encoding is None:
            raise ValueError(
                "x is a data frame, but this run has no table's encoding. A stored run holds none, so open its sweep "
                "with its setup, or pass the encoded inputs"
            )
        frame = frame.copy(deep=False)
        for column in self.encoding:
            if "since" in column and column["name"] in frame:
                since = (pd.Timedelta if column["since"].lstrip("-").startswith("P") else pd.Timestamp)(column["since"])
                frame[column["name"]] = (frame[column["name"]] - since).dt.total_seconds()
        inputs: Tensor = Preprocessing(None, columns.Columns.encoded_as(self.encoding), None).read(frame, "x")[0]
        return inputs

    def _prepare(self, x: Tensor, in_dict: bool) -> Tensor:
        """Normalise or cast one input, as it was for training."""
        if self.takes_pixels:
            if x.dtype != torch.uint8:
                raise ValueError(f"the ensemble normalises uint8 images, as Data took them, but x is {x.dtype}")
            by_channel = (-1, *[1] * (x.ndim - 2))
            return x.to(self.scale.dtype) * self.scale.view(by_channel) + self.shift.view(by_channel)
        if x.dtype == torch.bool and in_dict:  # a mask
            return x
        if not x.is_floating_point() and x.dtype not in (torch.uint8, torch.bool):  # ids
            return x.long()
        return (x[:, None] if x.ndim == 1 and x.is_floating_point() else x).to(self.scale.dtype)

    def _mean(self, outputs: Tensor, rows: int) -> Tensor:
        """Return what one member's outputs predict, as ``(rows, ..., outputs)``."""
        if self.shape[-1] == 1:
            dense_axes = len(self.shape) - 1
            if not dense_axes or outputs.shape[-1] != 1:
                outputs = outputs.reshape(rows, *outputs.shape[outputs.ndim - dense_axes :], 1)
        elif self.class_dim == 1 or outputs.shape[-1] != self.shape[-1]:
            outputs = outputs.movedim(1, -1)
        return predicted_means(outputs, self.output)


def _encoding_of(preprocessing: Preprocessing | None) -> list[dict[str, Any]] | None:
    """Describe a table's encoding. A column of times counts seconds from the time under ``"since"``."""
    import pandas as pd

    if preprocessing is None or preprocessing.table is None:
        return None
    encoding = columns.fit_encoding(preprocessing.table)
    for column, seconds in zip(encoding, preprocessing.table.points.T, strict=True):
        raw = preprocessing.raw_points.get(column["name"])
        if isinstance(raw, pd.Series) and raw.dtype.kind in "mM" and "mean" in column and not np.isnan(seconds).all():
            known = int(np.isnan(seconds).argmin())
            column["since"] = (raw.iloc[known] - pd.Timedelta(seconds=seconds[known])).isoformat()
    return encoding


def ensemble_curve(
    run: Record, decomposition: str | None = None, *, sizes: Iterable[int] | None = None, combine: str | None = None
) -> DataFrame:
    """List the expected ``loss`` of an ensemble of ``k`` members, with its standard error.

    Where the gain over one member needs no label, it is given as ``diversity``. On a ``Crossed`` run, the columns
    that start with ``deep_`` are those of members that differ only in their seed.

    Args:
        sizes: the values of k, by default as many as the members allow. Squared loss allows any.
        combine: what the ensemble averages. Zero-one loss takes ``"votes"`` (its default), ``"probabilities"``, as
            ``ensemble()`` does, or ``"logits"``. Cross-entropy takes ``"logits"`` (its default) or
            ``"probabilities"``. The other losses have one way each. The column ``combine`` names it.
    """
    import pandas as pd

    predictions = run._predictions
    spec = loss_of(predictions, decomposition)
    choices = [other.name for other in all_losses() if other.running_losses or other.name == "squared"]
    check_choice(spec.name, "the decomposition for an ensemble curve", choices)
    ways = _ways_to_combine(predictions, spec)
    combine = ways[0] if combine is None else combine
    if combine != "votes":
        check_known_outputs(predictions)
    check_choice(combine, f"for this run's {spec.label}, combine", ways)
    ks = None if sizes is None else [check_int(k, "an ensemble's size") for k in sizes]
    terms = decompose(predictions, spec.name)
    counted = ~terms.per_point.loss.flatten().isnan()
    scope = terms.scope
    if spec.running_losses is None:
        ks = list(range(1, len(run.outputs) + 1)) if ks is None else ks
        curves = _closed_form(predictions, terms, counted, ks)
    else:
        # A vote among crossed members may take any of them. An average must agree with the terms.
        candidates = _candidates(predictions, independent=not spec.quadratic)
        ks = _available_sizes(predictions, candidates, ks)
        curves = _from_subsets(predictions, spec, combine, terms, counted, candidates, ks)
        scope = GIVEN_POOL if predictions.plan == "Disjoint" else scope  # members of different cuts overlap

    losses = terms.per_point.loss.flatten()[counted].double()
    clusters = None if terms._points.clusters is None else terms._points.clusters[counted]
    table: dict[str, Any] = {"k": ks}
    for prefix, (gains, over_members) in curves.items():
        gain = gains.nanmean(1)
        table[f"{prefix}loss"] = (terms.loss.double() - gain).numpy()
        variance = ensembles.variance_over_points(losses - gains, clusters) + over_members
        table[f"{prefix}loss_stderr"] = variance.sqrt().numpy()
        if spec.name != "zero_one" and combine == ways[0]:  # any other gain depends on the labels
            table[f"{prefix}diversity"] = gain.numpy()
    return pd.DataFrame(table | {"decomposition": spec.name, "combine": combine, "scope": scope or ""})


def plot_ensemble_curve(
    run: Record,
    decomposition: str | None = None,
    *,
    sizes: Iterable[int] | None = None,
    combine: str | None = None,
    ax: Axes | None = None,
    figsize: Size = None,
) -> Figure:
    """Draw ``ensemble_curve`` with 95% intervals: for ``combine``, or by default for each way that applies."""
    predictions = run._predictions
    spec = loss_of(predictions, decomposition)
    ways = ["votes"] if run.output == "scores" else _ways_to_combine(predictions, spec)
    sizes = None if sizes is None else sorted(sizes)
    curves = {way: ensemble_curve(run, spec.name, sizes=sizes, combine=way) for way in ([combine] if combine else ways)}
    ax = ax or new_panels(1, figsize)[0]
    for (way, curve), (color, marker) in zip(curves.items(), SERIES, strict=False):
        for column, line, among in (("loss", "-", ""), ("deep_loss", "--", ", one training set")):
            if column in curve:
                label = ("vote" if way == "votes" else f"mean of {way}") + among
                dot = marker if len(curve) <= MOST_MARKERS else ""
                loss, reach = curve[column], Z_95 * curve[f"{column}_stderr"]
                ax.plot(curve.k, loss, color=color, marker=dot, markersize=4, linestyle=line, label=label)
                ax.fill_between(curve.k, loss - reach, loss + reach, color=color, alpha=0.1, linewidth=0.5)
    given = curve["scope"].iloc[0] == GIVEN_POOL
    return finish_panel(ax, "members in the ensemble", f"{spec.label}, {GIVEN_POOL}" if given else spec.label)


def _ways_to_combine(run: Predictions, spec: LossSpec) -> list[str]:
    """List what an ensemble can average under this loss. The first is the default."""
    if spec.name == "squared":
        return ["probabilities" if has_votes(run) else "values"]
    if spec.name == "zero_one":
        return ["votes", "probabilities", *["logits"] * has_logits(run)]
    return ["logits", "probabilities"] if has_logits(run) else ["parameters"]


def _beyond_points(terms: Decomposition, name: str) -> float:
    """Return the part of a term's standard error that comes from the members and the pool."""
    try:
        whole, of_points = (float(getattr(terms.standard_errors(over=over), name)) for over in ("both", "points"))
    except NoErrorBar:
        return torch.nan
    return float(max(whole**2 - of_points**2, 0) ** 0.5)


def _deep_ensembles(run: Predictions) -> Tensor | None:
    """Return rows of members that differ only in their seed."""
    if isinstance(run.groups, Crossing) and run.groups.levels[_SEED] > 1:
        return ensembles.differing_only_in(run.groups, _SEED)
    return None


def _closed_form(run: Predictions, terms: Decomposition, counted: Tensor, ks: list[int]) -> _Curves:
    """Work out squared loss, where an average of k members removes the share 1 − 1 / k of their variance."""
    removed = 1 - 1 / torch.tensor(ks, dtype=torch.float64, device="cpu")
    variances = {"": terms.per_point.variance}
    if (deep := _deep_ensembles(run)) is not None:
        cells = deep.flatten().argsort() // deep.shape[1]
        variances["deep_"] = decompose(run, "squared", groups=cells).per_point.variance
    # The loss is a mixture of one member's loss and the bias, so its error is at most that mixture of theirs.
    error = (1 - removed) * _beyond_points(terms, "loss") + removed * _beyond_points(terms, "bias")
    return {name: (own.flatten()[counted] * removed[:, None], error.square()) for name, own in variances.items()}


def _from_subsets(
    run: Predictions,
    spec: LossSpec,
    combine: str,
    terms: Decomposition,
    counted: Tensor,
    candidates: dict[str, Tensor],
    ks: list[int],
) -> _Curves:
    """Estimate the gains from random ensembles of the ``candidates``."""
    prepared = terms._jackknife.prepared
    assert prepared is not None and spec.running_losses is not None
    prepared = prepared.select(slice(None) if counted.all() else counted)
    losses, predictions, mask = spec.running_losses, prepared.predictions, prepared.groups.mask
    if combine == "votes":
        predictions = prepared.compress(predictions)
    elif spec.name == "zero_one":
        losses = ensembles.mean_score_errors
        if has_logits(run):
            predictions = predictions.softmax(-1) if combine == "probabilities" else predictions.log_softmax(-1)
    elif combine == "probabilities":
        losses = ensembles.with_mean_probabilities(losses, run.output == "binary_logits")

    single = _beyond_points(terms, "loss") ** 2
    sizes = torch.tensor(ks, dtype=torch.int64, device="cpu")
    curves = {}
    for prefix, rows in candidates.items():
        largest = min(max(ks, default=1), rows.shape[1])
        found = ensembles.gains(losses, predictions, prepared.target, mask, rows, largest)
        over_members = torch.full_like(sizes, single, dtype=torch.float64)
        if not isinstance(run.groups, Crossing):
            # The delete-d jackknife, which has too few subsets to go on beyond half of the members.
            members = len(predictions) if mask is None else int(mask.sum(0).median())
            k = sizes.clamp(max=max(1, members // 2))
            over_members = over_members.maximum(found.spread[k - 1] * k / (members - k) * (sizes > 1))
        gains = found.at_points[sizes.clamp(max=largest) - 1].where(sizes[:, None] <= largest, torch.nan)
        curves[prefix] = gains, over_members
    return curves


def _candidates(run: Predictions, independent: bool) -> dict[str, Tensor]:
    """Return, by the prefix of a curve's columns, rows of members that may form an ensemble."""
    if isinstance(run.groups, Crossing) and independent:
        candidates = {"": ensembles.sharing_nothing(run.groups)}
    else:
        candidates = {"": ensembles.any_members(len(run.outputs))}
    deep = _deep_ensembles(run)
    return candidates if deep is None else candidates | {"deep_": deep}


def _available_sizes(run: Predictions, candidates: dict[str, Tensor], ks: list[int] | None) -> list[int]:
    """Check the caller's sizes, or choose all that the candidates allow."""
    members = len(run.outputs)
    if ks is not None:
        if max(ks, default=0) > members:
            raise ValueError(f"this ensemble can have at most the run's {members} members, not {max(ks)}")
        return ks
    largest = max(rows.shape[1] for rows in candidates.values())
    if run.mask is not None:
        largest = min(largest, max(2, int(run.mask.sum(0).median())))
    return list(range(1, largest + 1))
