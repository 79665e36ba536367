"""Nearest neighbours, with k=5."""

from functools import partial

from faiss_imputer import FaissImputer
from sklearn.impute import KNNImputer

from .measure import time_median, time_median_in_r, time_python_engine
from .page import format_comparison
from .tables import format_label, make_normal_table, make_untuned_tables

PEERS = {
    "faiss-imputer, complete donors": FaissImputer(5, donor_policy="complete"),
    "faiss-imputer, all donors": FaissImputer(5, donor_policy="available"),
    "KNNImputer": KNNImputer(n_neighbors=5),
}


def _measure_table(table, kind):
    ours, name = time_python_engine(table, "vim_knn"), {"Table": format_label(table, kind)}
    theirs = time_median_in_r("VIM::kNN(data, k = 5, imp_var = FALSE)", table)
    yield name | format_comparison("VIM", theirs, ours)
    if kind != "mixed":
        enough_complete = len(table.dropna()) >= 5
        timed = {
            peer: time_median(partial(imputer.fit_transform, table.to_numpy()))
            for peer, imputer in PEERS.items()
            if enough_complete or "complete" not in peer
        }
        fastest = min(timed, key=timed.get)
        yield name | format_comparison(fastest, timed[fastest], ours)


def run():
    rows = [
        *_measure_table(make_normal_table(10_000, 20), "normal"),
        *_measure_table(make_normal_table(1000, 15), "normal"),
    ]
    for kind, table in make_untuned_tables().items():
        rows += _measure_table(table, kind)
    return [rows]
