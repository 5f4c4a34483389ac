"""`GridFeatures`: zoning, which describes a bitmap by the ink in each cell of a coarse grid."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from dask_reduce.base.estimator import Transformer
from dask_reduce.base.plan import Field, Fields
from dask_reduce.core.batch import Batch
from dask_reduce.core.matrix import Centres
from dask_reduce.core.params import check_choice, check_integer, check_real, require_rows
from dask_reduce.engine.scan import scan_one
from dask_reduce.engine.step import Step
from dask_reduce.errors import DataError, ParameterError
from dask_reduce.extraction.new_columns import Replace
from dask_reduce.summaries.moments import Moments
from dask_reduce.typing import Columns, Data, TargetLike

_MAX_CELLS_PER_SIDE = 100
_BLOCK_PIXELS = 1 << 18  # pixels worked on at once, which stay in the processor's cache


class GridFeatures(Transformer):
    """Replace a bitmap, stored as a column for each pixel, by the ink in each cell of a grid.

    Each image is cropped to its ink and divided into equal cells, named grid0_0, grid0_1, ...
    by row and column. A pixel that lies in several cells is split by area, so the features are
    exact. A missing or infinite pixel has no ink, and a blank image gives zeros. `fit` takes one
    pass to find `full_ink`, or none if that is given; `transform` holds one batch.

    Parameters
    ----------
    shape : (int, int), default=None
        The image's height and width, of which one may be -1. By default it is square.
    grid : int or (int, int), default=5
        The cells down and across, or one number for both.
    crop : bool, default=True
        Lay the grid on the smallest box that holds the ink, and not on the whole image.
    share_of : {"cell", "image"}, default="cell"
        ``"cell"`` gives the share of each cell that ink covers; ``"image"``, each cell's share
        of all the ink.
    threshold : float, default=0
        Values up to this are blank paper. It may not be negative.
    full_ink : float, default=None
        The value of a fully inked pixel; greater ones count as this. By default, the greatest
        value in `fit`.
    columns : column label or list of them, default=None
        The pixels, row by row. By default, every number column but the one named as `y`; or
        every boolean column, if there are more of those.

    Attributes
    ----------
    shape_ : tuple of int
        The height and width of the images.
    full_ink_ : float
        The value of a fully inked pixel.

    See Also
    --------
    PCA : Replace number columns by their principal components.
    FeatureComposer : Add columns that are computed from others.

    Examples
    --------
    >>> import numpy as np, dask_reduce as dr
    >>> image = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0]])
    >>> dr.GridFeatures(grid=2).fit_transform(image.reshape(1, 16)).reshape(2, 2).round(3)
    array([[1.   , 0.   ],
           [1.   , 0.667]])
    """

    _saved: ClassVar[Fields] = {"shape": Field(), "full_ink": Field(float)}

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        grid: int | Sequence[int] = 5,
        *,
        crop: bool = True,
        share_of: str = "cell",
        threshold: float = 0,
        full_ink: float | None = None,
        columns: Columns | None = None,
    ) -> None:
        self.shape = shape
        self.grid = grid
        self.crop = crop
        self.share_of = share_of
        self.threshold = threshold
        self.full_ink = full_ink
        self.columns = columns

    def fit(self, X: Data, y: TargetLike | None = None) -> Self:
        """Find the image's shape and, unless it is given, the value of full ink."""
        dataset, names = self._open(X, y)
        self._check()
        shape, full_ink = _resolve_shape(self.shape, len(names)), self.full_ink
        if full_ink is None:
            moments = scan_one(dataset, Moments(names)).compute()
            require_rows(moments[["count", "nulls", "infinite"]].to_numpy().sum())
            full_ink = moments["max"].astype(float).max()
            if not full_ink > self.threshold:
                raise DataError(
                    f"No pixel is above the threshold, {self.threshold}, so there is no ink. "
                    "Check the columns, or give full_ink."
                )
        self.shape_, self.full_ink_ = shape, float(full_ink)
        self._mark_fitted(dataset.schema, y, names)
        return self

    def _choose(self, schema: pa.Schema, target: Sequence[str]) -> list[str]:
        numbers = super()._choose(schema, target)
        flags = [f.name for f in schema if f.type == pa.bool_() and f.name not in target]
        return flags if self.columns is None and len(flags) > len(numbers) else numbers

    def _check(self) -> None:
        self._grid_shape()
        check_choice("share_of", self.share_of, ("cell", "image"))
        check_real("threshold", self.threshold, least=0)
        if self.full_ink is not None:
            check_real("full_ink", self.full_ink, above=self.threshold)

    def _grid_shape(self) -> list[int]:
        sides = _pair("grid", [self.grid] * 2 if np.ndim(self.grid) == 0 else self.grid)
        return [check_integer("grid", side, 1, _MAX_CELLS_PER_SIDE) for side in sides]

    def step(self) -> Step:
        return InkGrid([str(label) for label in self._labels], self._grid_shape(), self)

    def _check_loaded(self) -> None:
        self._check()
        self.shape_ = _resolve_shape(self.shape_, len(self._labels))
        check_real("full_ink", self.full_ink_, above=self.threshold)


def _pair(name: str, value: Any) -> list[int]:
    if np.shape(value) != (2,) or not all(isinstance(side, Integral) for side in value):
        raise ParameterError(f"{name} must be two whole numbers, down and across, not {value!r}.")
    return [int(side) for side in value]


def _resolve_shape(shape: Any, pixels: int) -> tuple[int, int]:
    """The (height, width) of an image of `pixels` pixels, with None or -1 resolved."""
    height, width = [math.isqrt(pixels)] * 2 if shape is None else _pair("shape", shape)
    if height == -1 and width > 0:
        height = pixels // width
    if width == -1 and height > 0:
        width = pixels // height
    if height < 1 or height * width != pixels:
        image = "a square image" if shape is None else f"an image of shape {tuple(shape)}"
        raise DataError(
            f"{pixels:,} number columns do not make {image}. Give its shape; name any label "
            "as y; or choose the pixels with columns."
        )
    return height, width


class InkGrid(Replace):
    """The step that replaces the pixel columns by one column for each cell."""

    def __init__(self, pixels: Sequence[str], cells: Sequence[int], fitted: GridFeatures) -> None:
        self.down, self.across = cells
        super().__init__(pixels, [f"grid{i}_{j}" for i, j in np.ndindex(self.down, self.across)])
        self.pixels = Centres(pixels, [0.0] * len(pixels), np.zeros(len(pixels)))
        self.shape, self.crop, self.share_of = fitted.shape_, fitted.crop, fitted.share_of
        self.threshold, self.full_ink = fitted.threshold, fitted.full_ink_

    def fill(self, batch: Batch, out: np.ndarray) -> None:
        step = max(_BLOCK_PIXELS // max(len(self.reads), len(self.labels)), 1)
        for rows, block in self.pixels.blocks(batch):
            for start in range(0, block.shape[1], step):
                images = block[:, start : start + step].reshape(*self.shape, -1)
                out[:, rows][:, start : start + step] = self._features(images)

    def _features(self, images: np.ndarray) -> np.ndarray:
        """Turn pixels by (y, x, image) into features by (cell, image)."""
        inked = images > self.threshold
        ink = np.minimum(images, self.full_ink) * inked
        down = _overlaps(inked.any(axis=1) | (not self.crop), self.down)
        across = _overlaps(inked.any(axis=0) | (not self.crop), self.across)
        bands = np.einsum("iyn,yxn->ixn", down, ink)
        cells = np.einsum("ixn,jxn->ijn", bands, across).reshape(len(self.labels), -1)
        if self.share_of == "cell":
            return np.minimum(cells / self.full_ink, 1)  # rounding must not pass 1
        total = cells.sum(axis=0)
        return cells / np.where(total > 0, total, 1)


def _overlaps(inked: Any, cells: int) -> np.ndarray:
    """The share of each cell's side that each line of pixels covers, by (cell, line, image).

    `inked` marks, by (line, image), the lines that the grid must span.
    """
    first = inked.argmax(axis=0)
    length = len(inked) - inked[::-1].argmax(axis=0) - first
    # Measured in cells from the start of the ink, cell i is from i to i + 1.
    edges = (np.arange(len(inked) + 1)[:, None] - first) * cells / length
    return np.diff(np.clip(edges - np.arange(cells)[:, None, None], 0, 1), axis=1)
