"""What one scan learns about one tensor. docs/statistics.md gives the accuracy of each number."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, fields

import numpy as np

from ckptwatch.schema.dtypes import dtype_named
from ckptwatch.schema.records import PRIVATE, Record

SKETCH_SIZE = 1024
"""The number of sums in a fingerprint."""
BINS = 64
"""The number of bins in a histogram."""
QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
"""The shares at which quantiles are taken."""


@dataclass(frozen=True, slots=True, eq=False)
class TensorStats(Record):
    """The statistics of one tensor.

    Apart from the counts and the digest, they are over the finite values, and None where there are none.
    All of them are None if the tensor was not scanned.
    """

    name: str
    """The tensor's name in the `state_dict`."""
    shape: tuple[int, ...]
    """The size of each axis. It is empty for a scalar."""
    dtype: str
    """The type in which it was saved, as torch spells it. For a quantized layer, that of its codes."""
    numel: int
    """The number of its values."""
    nan: int | None = None
    """How many values are NaN."""
    inf: int | None = None
    """How many values are infinite, of either sign."""
    zeros: int | None = None
    """How many values are zero, of either sign."""
    min: float | None = None
    """The smallest value."""
    max: float | None = None
    """The largest value."""
    mean: float | None = None
    """The mean."""
    std: float | None = None
    """The standard deviation of the population, which divides by n."""
    abs_mean: float | None = None
    """The mean magnitude."""
    l2: float | None = None
    """The Euclidean norm. It is also None if it is too large for a float64."""
    digest: str | None = None
    """64 bits, in hex, that change if any value does."""
    mantissa_bits: int | None = None
    """How many bits of mantissa the values make use of. It is None unless they are floats."""
    quantiles: tuple[float, ...] | None = None
    """The quantiles at 1%, 5%, 25%, 50%, 75%, 95% and 99%."""
    bulk_max: float | None = None
    """The largest magnitude once the largest few (an eighth of the values, at most 8) are set aside."""
    sketch_unit: float = field(default=1.0, metadata=PRIVATE)
    """The power of two by which the sums of the fingerprint were divided."""
    sketch: np.ndarray | None = field(default=None, repr=False, metadata=PRIVATE)
    """The fingerprint, in float32 and in multiples of `sketch_unit`."""
    histogram: np.ndarray | None = field(default=None, repr=False, metadata=PRIVATE)
    """The counts in 64 equal bins from `min` to `max`."""

    @property
    def scanned(self) -> bool:
        """Whether its values were read."""
        return self.digest is not None

    @property
    def non_finite(self) -> int:
        """How many values are NaN or infinite."""
        return (self.nan or 0) + (self.inf or 0)

    @property
    def is_float(self) -> bool:
        """Whether its values are floating-point numbers, real or complex. Decoded ones are."""
        kind = dtype_named(self.dtype).kind
        return kind in ("float", "complex") or (kind == "opaque" and self.scanned)

    @property
    def is_matrix(self) -> bool:
        """Whether it extends along two axes or more, as a linear layer's or a convolution's weight does."""
        return is_matrix_shape(self.shape)

    @property
    def rms(self) -> float:
        """The root mean square. It is 0 without finite values."""
        return math.hypot(self.mean or 0.0, self.std or 0.0)

    @property
    def norm(self) -> float:
        """The same as `l2`, but 0 without finite values and infinite where it overflows."""
        if self.l2 is not None:
            return self.l2
        return 0.0 if self.mean is None else math.inf

    @property
    def abs_max(self) -> float:
        """The largest magnitude. It is 0 without finite values."""
        return max(abs(self.min or 0.0), abs(self.max or 0.0))

    def without_arrays(self) -> TensorStats:
        """Drop the fingerprint and the histogram, which take most of the memory.

        Returns:
            A record with the other statistics.
        """
        if self.sketch is None:
            return self
        return TensorStats(*_scalars_of(self))

    def distance(self, other: TensorStats) -> float | None:
        """Estimate the Euclidean distance to another tensor from the two fingerprints.

        Args:
            other: The statistics of the other tensor, such as the same weight in an earlier save.

        Returns:
            The estimate, or None if the shapes differ or either tensor has NaN, Inf or no fingerprint.
            Tensors with the same digest have the distance 0 even without fingerprints.
        """
        if self.shape != other.shape or not self.scanned or self.non_finite or other.non_finite:
            return None
        if self.digest == other.digest and self.dtype == other.dtype:
            return 0.0
        if self.sketch is None or other.sketch is None or len(self.sketch) != len(other.sketch):
            return None
        unit = max(self.sketch_unit, other.sketch_unit)
        difference = self._sketch_in(unit)
        difference -= other._sketch_in(unit)
        return math.sqrt(difference.dot(difference)) * unit

    def _sketch_in(self, unit: float) -> np.ndarray:
        """A copy of the fingerprint in float64, as multiples of `unit`."""
        assert self.sketch is not None
        sketch = self.sketch.astype(np.float64)
        if unit != self.sketch_unit:
            sketch *= self.sketch_unit / unit
        return sketch

    def cosine(self, other: TensorStats, distance: float) -> float | None:
        """Work out the cosine of the angle to another tensor, from the two norms and the distance.

        Args:
            other: The statistics of the other tensor.
            distance: The Euclidean distance between the two.

        Returns:
            The cosine, or None if either norm is zero or overflows.
        """
        a = self.norm
        b = other.norm
        if not (0 < a < math.inf and 0 < b < math.inf):
            return None
        # This is the law of cosines, in an order in which no square can overflow.
        cosine = (a / b + b / a - (distance / a) * (distance / b)) / 2
        return max(-1.0, min(1.0, cosine))


SCALAR_FIELDS = tuple(each.name for each in fields(TensorStats) if each.name not in ("sketch", "histogram"))
"""The fields of `TensorStats` without its two arrays, which come last."""
_scalars_of = operator.attrgetter(*SCALAR_FIELDS)


def is_matrix_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape) > max(shape)
