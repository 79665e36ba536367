"""Donors from the leaves of trees: mice's cart and rf (Doove, van Buuren and Dusseldorp, 2014)."""

import math
from dataclasses import dataclass

import numpy as np

from ...data.arrays import Floats, Ints, Keys
from ..forest.rpart import create_rpart_state, prune
from ..forest.trees import ForestTask, Predictors, Trees, grow_trees, predict_trees
from ..jit import kernel
from .ranking import Variables

# mice's settings, and those that it leaves to rpart and ranger.
_MIN_LEAF_SIZE, _COMPLEXITY, _TREE_COUNT = 5, 1e-4, 10
_MIN_REGRESSION_SPLIT_SIZE = 6


@dataclass(frozen=True, eq=False)
class Leaves:
    """Trees whose leaves predict their node index, and the donors in each leaf.

    Attributes
    ----------
    trees : Trees
    starts : ndarray of shape (n_nodes + 1,)
        Where each node's donors begin in `values`.
    values : ndarray
        The donors' values of the target, by leaf and then in row order.
    """

    trees: Trees
    starts: Ints
    values: Floats

    @classmethod
    def from_trees(cls, trees: Trees, x: Floats, donors: Ints, responses: Floats) -> Leaves:
        """Assign all donors to leaves, including those outside a tree's sample."""
        np.copyto(trees.number, np.arange(len(trees.left)), where=trees.left == 0)
        return cls(
            trees, *_group_by_leaf(_find_leaves(trees, x, donors), responses, len(trees.left))
        )

    def find_leaves(self, x: Floats, cases: Ints) -> Ints:
        """Return the leaves, of shape (tree, case). `x` has a variable in each row."""
        return _find_leaves(self.trees, x, cases)

    def count_donors(self, leaves: Ints) -> Ints:
        """Return each case's donor count, summed over the trees."""
        sizes: Ints = (self.starts[leaves + 1] - self.starts[leaves]).sum(axis=0)
        return sizes

    def get_donor_values(self, leaves: Ints, indices: Ints) -> Floats:
        """Return one donor's value for each case, given its index among that case's donors."""
        ends = (self.starts[leaves + 1] - self.starts[leaves]).cumsum(axis=0)
        selected = (indices >= ends).sum(axis=0), np.arange(len(indices))
        values: Floats = self.values[self.starts[leaves[selected] + 1] - (ends[selected] - indices)]
        return values

    def count_classes(self, codes: Floats) -> Floats:
        """Return how many donors of each class each node has."""
        nodes = np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))
        cells = nodes * len(codes) + np.searchsorted(codes, self.values)
        counts = np.bincount(cells, minlength=(len(self.starts) - 1) * len(codes))
        return counts.reshape(-1, len(codes)).astype(np.float64)


def _find_leaves(trees: Trees, x: Floats, cases: Ints) -> Ints:
    skipped = np.ones((len(trees.roots), x.shape[1]), np.bool_)
    skipped[:, cases] = False
    leaf_indices = np.empty(skipped.shape)
    predict_trees(trees, x, skipped, leaf_indices)
    return leaf_indices.take(cases, axis=1).astype(np.intp)


@kernel
def _group_by_leaf(leaves: Ints, responses: Floats, nodes: int) -> tuple[Ints, Floats]:
    # A counting sort. Each leaf's count becomes its end, and then its start as it is filled.
    starts, values = np.zeros(nodes + 1, np.intp), np.empty(leaves.size)
    for tree in range(len(leaves)):
        for i in range(len(responses)):
            starts[leaves[tree, i]] += 1
    for node in range(nodes):
        starts[node + 1] += starts[node]
    for tree in range(len(leaves)):
        for i in range(len(responses) - 1, -1, -1):
            starts[leaves[tree, i]] -= 1
            values[starts[leaves[tree, i]]] = responses[i]
    return starts, values


def _build_task(
    x: Variables, variables: Ints, donors: Ints, responses: Floats, is_categorical: bool
) -> ForestTask:
    # As for cart: one tree on all the donors, which tries every variable.
    outcome, count = np.zeros(x.values.shape[1]), 0
    if is_categorical:
        codes = responses.astype(np.intp)
        occurring = (np.bincount(codes) > 0).cumsum()
        responses, count = (occurring[codes] - 1).astype(float), occurring[-1]
    outcome[donors] = responses
    return ForestTask(
        rows=donors.astype(np.uint32),
        columns=variables,
        outcome=outcome,
        exact_outcome=outcome,
        class_weights=np.ones(count),
        free_levels=np.zeros(len(x.values) + 1, np.intp),
        mtry=len(variables),
        sample_size=len(donors),
        replace=False,
        smallest_leaf=_MIN_LEAF_SIZE,
        smallest_parent=3 * _MIN_LEAF_SIZE,
        count_repeats=True,
    )


def fit_cart_leaves(
    x: Variables, variables: Ints, donors: Ints, responses: Floats, is_categorical: bool
) -> Leaves:
    """Grow the tree that rpart grows for mice."""
    task = _build_task(x, variables, donors, responses, is_categorical)
    counts = np.bincount(task.outcome[donors].astype(np.intp)) if is_categorical else np.empty(0)
    rpart = create_rpart_state(
        x.values.shape, counts.astype(np.float64), _MIN_LEAF_SIZE, _COMPLEXITY
    )
    trees, _ = grow_trees(
        Predictors(x.values, x.ranks), task, np.zeros(1, np.uint64), x.bins, rpart
    )
    prune(rpart, trees.left)
    return Leaves.from_trees(trees, x.values, donors, responses)


def fit_forest_leaves(
    x: Variables, variables: Ints, donors: Ints, responses: Floats, is_categorical: bool, seed: int
) -> Leaves:
    """Grow a forest by the rules that ranger follows for mice."""
    task = _build_task(x, variables, donors, responses, is_categorical)._replace(
        mtry=math.isqrt(len(variables)),
        replace=True,
        smallest_leaf=1,
        smallest_parent=2 if is_categorical else _MIN_REGRESSION_SPLIT_SIZE,
    )
    seeds: Keys = np.random.PCG64(seed).random_raw(_TREE_COUNT)
    trees, _ = grow_trees(Predictors(x.values, x.ranks), task, seeds, x.bins)
    return Leaves.from_trees(trees, x.values, donors, responses)
