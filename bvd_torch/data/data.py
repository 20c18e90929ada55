"""A pool to train on and the points to evaluate at."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import features
from .columns import Columns, encode, is_frame, read_frame, read_frames
from .eval_sets import EvalSet, Preprocessing, check_names
from .features import count_rows
from .labels import LabelReader, read_like
from .lazy import collect, concatenate, example_of, layout, match_rows, open_lazily, read_rows, take_rows
from .origin import Origin
from .splitting import check_clusters_apart, read_clusters, split_rows

_NAMES_SHOWN = 40


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Data:
    """The pool (``x``, ``y``) that training sets are drawn from, and the points (``x_eval``, ``y_eval``).

    Args:
        x, x_eval: ``(rows, ...)`` tensors or arrays, or dicts of them, which are left as they are; or
            data frames, whose numeric columns are standardised and nominal ones one-hot encoded, on the pool.
        y, y_eval: labels ``(rows,)`` of any sortable type, or values ``(rows,)`` or ``(rows, outputs)``.
            Labels are stored as positions in ``classes``. Dense targets, for pixels, tokens or several binary
            labels, are class numbers or values ``(rows, ...)``.
        task: ``"classification"`` or ``"regression"``. By default a float ``y`` means regression.
        expected: the expected label or the class distribution at the points, where it is known.
        noise: a regression label's variance, one number or ``(points,)``. Without it, that is
            estimated from how far ``y_eval`` lies from ``expected``.
        normalize: how uint8 images are scaled when a batch is drawn: ``"pool"`` for the pool's mean
            and deviation by channel, or ``(mean, std)`` for pixels from 0 to 1. None only casts them.
        eval_sets: further sets of points by name, each ``(x, y)`` or ``(x, y, clusters)``; see ``Run.on``.
        clusters: the cluster, such as a patient, of each row of the pool. Members then draw whole clusters.
        eval_clusters: the cluster of each point. Error bars then take clusters, not points, as independent.
        ignore_index: a label that counts for nothing, in training and in the terms. In dense class labels it is
            -100 by default, as in torch.
        num_classes: how many classes a model scores, such as its vocabulary, where the labels may not reach it.
            With this or ``ignore_index``, as with dense targets, labels are the class numbers themselves.
        keep: the columns of a data frame to store with a run. By default a stored run holds none of its cells.

    >>> Data(torch.zeros(3, 2), ["cat", "dog", "cat"], torch.zeros(1, 2), ["emu"]).classes
    ('cat', 'dog', 'emu')
    """

    x: Any  # a tensor, a dict of them, or LazyRows
    y: Tensor
    x_eval: Any
    y_eval: Tensor
    task: str
    classes: tuple[Any, ...] | None
    expected: Tensor | None
    noise: Tensor | None
    eval_sets: Mapping[str, EvalSet]
    clusters: Tensor | None  # numbered from 0, as are eval_clusters
    eval_clusters: Tensor | None
    _normalization: features.Normalization | None
    _columns: Columns | None  # of a table, before their encoding
    _origin: Origin  # of the points
    _pool_origin: Origin
    ignore_index: int | None = None
    _notes: tuple[str, ...] = ()  # on how a file was read
    _out_of_bag: bool = False
    _sections: tuple[int, ...] = ()  # the sizes of joined sets of points, which no batch may straddle

    def __init__(
        self,
        x: Any,
        y: Any,
        x_eval: Any,
        y_eval: Any,
        *,
        task: str | None = None,
        expected: Any = None,
        noise: Any = None,
        normalize: Any = None,
        eval_sets: Mapping[str, Any] | None = None,
        clusters: Any = None,
        eval_clusters: Any = None,
        ignore_index: int | None = None,
        num_classes: int | None = None,
        keep: Any = (),
    ) -> None:
        features.check_one_input(x, y)
        table = None
        origin = pool_origin = Origin()
        if is_frame(x) or is_frame(x_eval):
            table = read_frames(x, x_eval)
            origin, pool_origin = Origin.of(x_eval), Origin.of(x)
            x, x_eval = encode(table)
        origin = origin.keeping(keep)
        x = read_rows(x, "x")
        x_eval = match_rows(x, x_eval, "x_eval")
        pool = count_rows(x)
        points = count_rows(x_eval)
        reader = LabelReader(y, task, ignore_index, num_classes, beside_frame=table is not None)
        vars(self).update(
            reader.fields(reader.read(y, "y", pool), reader.read(y_eval, "y_eval", points), expected, noise),
            x=x,
            x_eval=x_eval,
            eval_sets={},
            clusters=read_clusters(clusters, "clusters", pool),
            eval_clusters=read_clusters(eval_clusters, "eval_clusters", points),
            _normalization=features.read_normalization(normalize, example_of(x)),
            _columns=table,
            _origin=origin,
            _pool_origin=replace(pool_origin, keep=origin.keep),
        )
        if clusters is not None and eval_clusters is not None:
            check_clusters_apart(clusters, eval_clusters)
        if eval_sets is not None:
            vars(self).update(vars(self.with_eval_sets(eval_sets)))

    @classmethod
    def split(
        cls,
        x: Any,
        y: Any,
        *,
        pool: int,
        seed: int = 0,
        task: str | None = None,
        normalize: Any = None,
        clusters: Any = None,
        eval_sets: Mapping[str, Any] | None = None,
        ignore_index: int | None = None,
        num_classes: int | None = None,
        keep: Any = (),
    ) -> Data:
        """Take ``pool`` rows at random for training; the rest are the points.

        With ``clusters``, one for each row, no cluster is divided, and the pool has about ``pool`` rows.
        """
        x, origin = _read_whole(x, y, keep)
        reader = LabelReader(y, task, ignore_index, num_classes, beside_frame=is_frame(x))
        return cls._divide(x, y, origin, reader, clusters, (pool, seed), normalize).with_eval_sets(eval_sets or {})

    @classmethod
    def out_of_bag(
        cls,
        x: Any,
        y: Any,
        *,
        task: str | None = None,
        normalize: Any = None,
        clusters: Any = None,
        eval_sets: Mapping[str, Any] | None = None,
        ignore_index: int | None = None,
        num_classes: int | None = None,
        keep: Any = (),
    ) -> Data:
        """Put every row in the pool, to be evaluated by the members that did not train on it; see ``Run.mask``.

        With ``clusters``, a member is not evaluated on any cluster that it has a row of.
        """
        x, origin = _read_whole(x, y, keep)
        reader = LabelReader(y, task, ignore_index, num_classes, beside_frame=is_frame(x))
        return cls._divide(x, y, origin, reader, clusters, None, normalize).with_eval_sets(eval_sets or {})

    @classmethod
    def _divide(
        cls,
        x: Any,
        y: Any,
        origin: Origin,
        reader: LabelReader,
        clusters: Any,
        split: tuple[int, int] | None,
        normalize: Any = None,
    ) -> Data:
        """Make the pool and the points from one set of rows, by a ``split`` ``(pool, seed)`` or else out of bag.

        ``x`` is read already: it is tensors, or a data frame of float64 and categories.
        """
        rows = count_rows(x)
        y = reader.read(y, "y", rows)
        y = y if isinstance(y, Tensor) else np.fromiter(y, object)
        clusters = read_clusters(clusters, "clusters", rows)
        pool, points = [np.arange(rows)] * 2 if split is None else split_rows(rows, *split, clusters)
        table = None
        x_eval = x
        if is_frame(x):
            table = Columns.gather(x.columns, (column.values for _, column in x.items()), pool, points)
            x, x_eval = encode(table)
        elif split is not None:
            x, x_eval = take_rows(x, pool), take_rows(x, points)
        options = {"normalize": normalize, **reader.options}
        if split is None:
            data = cls(x, y, x, y, clusters=clusters, **options)
            data = data._with(x_eval=data.x, eval_clusters=data.clusters, _out_of_bag=True)
            return data._with(_columns=table, _origin=origin, _pool_origin=origin)
        if clusters is not None:
            options |= {"clusters": clusters[pool], "eval_clusters": clusters[points]}
        data = cls(x, y[pool], x_eval, y[points], **options)
        return data._with(_columns=table, _origin=origin.take(points), _pool_origin=origin.take(pool))

    @classmethod
    def from_torch(
        cls,
        train_dataset: Any,
        eval_dataset: Any,
        *,
        task: str | None = None,
        normalize: Any = None,
        eval_sets: Mapping[str, Any] | None = None,
        clusters: Any = None,
        eval_clusters: Any = None,
        lazy: bool = False,
        num_workers: int | None = None,
        y: Any = None,
        y_eval: Any = None,
        ignore_index: int | None = None,
        num_classes: int | None = None,
    ) -> Data:
        """Read datasets of ``(input, label)`` pairs. PIL images become uint8 ``(channels, height, width)``.

        Args:
            eval_sets: further datasets by name, each alone or as ``(dataset, clusters)``.
            lazy: read rows on demand, so that random transforms stay random. Otherwise they are read into memory
                once, and a random transform is drawn once, from a fixed seed.
            num_workers: the ``DataLoader`` processes that read lazy rows. Default: one less than torch has
                threads, and at most 8. Results do not depend on it.
            y, y_eval: the labels of lazy rows, such as ``train_dataset.targets``, which saves a pass over them.
        """
        if lazy and isinstance(normalize, str):
            raise ValueError(f"with lazy=True, normalize must be (mean, std), not {normalize!r}")
        if not lazy and not (num_workers is None and y is None and y_eval is None):
            raise ValueError("num_workers, y and y_eval apply only with lazy=True")
        sets = {
            name: given if isinstance(given, tuple) and len(given) == 2 else (given, None)
            for name, given in check_names(eval_sets or {}).items()
        }
        datasets = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
        datasets |= {f"eval_sets[{name!r}]": dataset for name, (dataset, _) in sets.items()}
        pool, points, *others = open_lazily(datasets, num_workers, (y, y_eval)) if lazy else collect(datasets)
        return cls(
            *pool,
            *points,
            task=task,
            normalize=normalize,
            eval_sets={name: (*pair, sets[name][1]) for name, pair in zip(sets, others, strict=True)},
            clusters=clusters,
            eval_clusters=eval_clusters,
            ignore_index=ignore_index,
            num_classes=num_classes,
        )

    def with_eval_sets(self, eval_sets: Mapping[str, Any]) -> Data:
        """Return a copy with these evaluation sets too, for data from ``bvd.datasets``."""
        data = self._with()
        for name, given in check_names(eval_sets).items():
            data = data._with_eval_set(name, given)
        return data

    def _with_eval_set(self, name: str, given: Any, origin: Origin | None = None) -> Data:
        what = f"eval_sets[{name!r}]"
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise ValueError(f"{what} must be (x, y) or (x, y, clusters), not a {type(given).__name__}")
        if self._columns is not None and not is_frame(given[0]):
            raise ValueError(
                f"x of {what} must be a data frame, as the pool is a table, not a {type(given[0]).__name__}"
            )
        x, table = self._preprocessing.read(given[0], f"x of {what}")
        y = read_like(given[1], f"y of {what}", self.y_eval, self.classes, self.ignore_index)
        if len(y) != count_rows(x):
            raise ValueError(f"{what} has {count_rows(x)} rows of x but {len(y)} of y")
        clusters = read_clusters(given[2], f"the clusters of {what}", len(y)) if len(given) == 3 else None
        if self._columns is None or table is None:
            return self._with(eval_sets={**self.eval_sets, name: EvalSet(x, y, clusters)})
        own = EvalSet(x, y, clusters, table.points, replace(origin or Origin.of(given[0]), keep=self._origin.keep))
        return self._with(eval_sets={**self.eval_sets, name: own}, _columns=replace(self._columns, levels=table.levels))

    @property
    def _is_plain(self) -> bool:
        """Whether each row has one class or one vector of values, and no label is ignored."""
        return self.y.ndim <= (1 if self.classes else 2) and self.ignore_index is None

    @property
    def outputs(self) -> int:
        """The number of outputs that a model for this data has; with dense targets, at each position."""
        if self.classes:
            return len(self.classes)
        return self.y.shape[1] if self.y.ndim == 2 else 1

    @property
    def inputs(self) -> int:
        """The number of values in a row of ``x``, after any encoding."""
        return sum(tensor[0].numel() for tensor in features.tensors_in(example_of(self.x)))

    @property
    def columns(self) -> dict[Any, str] | None:
        """The kind of each input column of a table, ``"numeric"`` or ``"nominal"``. It is None for other data."""
        if self._columns is None:
            return None
        pairs = zip(self._columns.names, self._columns.nominal, strict=True)
        return {name: "nominal" if nominal else "numeric" for name, nominal in pairs}

    def describe(self) -> str:
        """Say what was understood, so that a misreading shows: the rows, the columns, the task and the classes."""
        pool = len(self.y)
        points = len(self.y_eval)
        lines = [f"{pool + points:,} rows: a pool of {pool:,} and {points:,} points"]
        if self._out_of_bag:
            lines = [f"{pool:,} rows, each evaluated by the members that do not train on it"]
        if (table := self._columns) is None:
            lines.append(f"x: {layout(self.x)}")
        else:
            pairs = list(zip(table.names, table.levels, strict=True))
            lines.append(_listing("numeric column(s)", [repr(name) for name, levels in pairs if levels is None]))
            lines.append(_listing("nominal column(s)", [f"{n!r} ({len(v)})" for n, v in pairs if v is not None]))
            missing = np.isnan(table.pool).sum() + (0 if self._out_of_bag else np.isnan(table.points).sum())
            lines.append(f"{missing:,} missing value(s); {self.inputs:,} inputs after encoding")
        if self.classes:
            lines.append(f"classification, {_listing('classes', list(map(repr, self.classes)))}")
        else:
            lines.append(f"regression, {self.outputs} output(s) from {self.y.min():g} to {self.y.max():g} in the pool")
        if not self._is_plain:
            ignored = "" if self.ignore_index is None else f"; labels of {self.ignore_index} are ignored"
            lines.append(f"a row's target has shape {tuple(self.y.shape[1:])}{ignored}")
        for clusters, where in ((self.clusters, "in the pool"), (self.eval_clusters, "among the points")):
            if clusters is not None:
                lines.append(f"{int(clusters.max()) + 1:,} clusters {where}")
        for name, own in self.eval_sets.items():
            clustered = "" if own.clusters is None else f" in {int(own.clusters.max()) + 1:,} clusters"
            if own.clusters is None and self.eval_clusters is not None:
                clustered = " without clusters"
            lines.append(f"evaluation set {name!r}: {len(own.y):,} points{clustered}")
        return "\n".join([*lines, *self._notes])

    def _outline(self) -> str:
        """Describe the data by its counts alone, for a run's settings, which are stored and shared."""
        what = f"{self.outputs:,} classes" if self.classes else f"{self.outputs:,} output(s)"
        points = "out of bag" if self._out_of_bag else f"{len(self.y_eval):,} points"
        return f"{self.task}, {what}, {self.inputs:,} inputs; a pool of {len(self.y):,} rows, {points}"

    @property
    def _points(self) -> EvalSet:
        table_values = None if self._columns is None else self._columns.points
        return EvalSet(self.x_eval, self.y_eval, self.eval_clusters, table_values, self._origin)

    @property
    def _preprocessing(self) -> Preprocessing:
        one_row = features.map_inputs(lambda tensor: tensor[:1].clone(), example_of(self.x))
        return Preprocessing(one_row, self._columns, self._origin.frame)

    def _also_at(self, sets: Sequence[EvalSet]) -> Data:
        """Return a copy whose points are followed by those of ``sets``, so that a learner predicts at all of them."""
        if not sets:
            return self
        joined = [self._points, *sets]
        table = self._columns
        if table is not None:
            table = replace(table, points=np.concatenate([own.table_values for own in joined]))
        return self._with(
            x_eval=concatenate([own.x for own in joined]),
            y_eval=torch.cat([own.y for own in joined]),
            _columns=table,
            _sections=(*(self._sections or [len(self.y_eval)]), *(len(own.y) for own in sets)),
        )

    def _with(self, **changes: Any) -> Data:
        """Make a copy that is not checked again."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def __repr__(self) -> str:
        """Describe the data in one line, or a table in full, as its reading is worth a look."""
        if self._columns is not None:
            return "Data({})".format(self.describe().replace("\n", "\n     "))
        what = f"{self.outputs} classes" if self.classes else f"{self.outputs} output(s)"
        return f"Data({self.task}, {what}, pool of {len(self.y)}, {len(self.y_eval)} points, x {layout(self.x)})"


def _listing(what: str, names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{len(names):,} {what}{': ' if names else ''}{', '.join(names[:_NAMES_SHOWN])}{more}"


def _read_whole(x: Any, y: Any, keep: Any) -> tuple[Any, Origin]:
    """Read the inputs before they are divided, so that an error names a row as the caller numbers it."""
    features.check_one_input(x, y)
    if is_frame(x):
        return read_frame(x), Origin.of(x).keeping(keep)
    x = read_rows(x, "x")
    return x, Origin.of(x).keeping(keep)
