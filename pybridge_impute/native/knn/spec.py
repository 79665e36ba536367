"""The options of the nearest-neighbour engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...data.arrays import Mask


@dataclass(frozen=True)
class KNNSettings:
    """The arguments of ``VIM::kNN``, with columns as positions in the table.

    Attributes
    ----------
    targets : tuple of int
        The columns to fill, in order.
    distance : tuple of int
        The columns that make up the distance.
    weights : tuple of float
        One weight, zero or more, for each distance column.
    k : int
        The number of neighbours.
    num_fun : {"median", "mean", "weighted.mean"}
        How the neighbours' numbers are combined.
    cat_fun : {"maxCat", "sampleCat"}
        Whether the mode of the neighbours' categories is used, or a random one.
    weight_dist : bool
        Whether neighbours are weighted by distance. For numbers, only "weighted.mean" uses this.
    method_stand : {"range", "iqr"}
        The spread that numbers are divided by.
    use_imputed_dist : bool
        Whether the values filled into earlier columns enter later distances.
    own_distance : dict
        For some targets, the columns that replace `distance`, with their weights.
    donors : dict
        For some targets, the rows that may donate. By default all that are observed.
    """

    targets: tuple[int, ...]
    distance: tuple[int, ...]
    weights: tuple[float, ...]
    k: int = 5
    num_fun: str = "median"
    cat_fun: str = "maxCat"
    weight_dist: bool = False
    method_stand: str = "range"
    use_imputed_dist: bool = True
    own_distance: Mapping[int, Mapping[int, float]] = field(default_factory=dict)
    donors: Mapping[int, Mask] = field(default_factory=dict)

    def get_weights(self, target: int) -> Mapping[int, float]:
        """Return the columns in a target's distance, with their weights."""
        shared = zip(self.distance, self.weights, strict=True)
        return self.own_distance.get(target, {j: w for j, w in shared if j != target})
