"""Published studies, rerun. Each is a module whose ``run`` returns a report."""

STUDIES = {
    "craniofacial": "six imputers on a small table of correlated skull measurements",
    "cervical": "scikit-learn's imputers and R's on cervical cancer risk factors",
    "lung": "how imputing the training data changes a survival classifier's AUC",
    "bootstrap-knn": "a diagnostic model validated with kNN inside each resample",
    "lecture": "from plots of missing values, through single imputation, to mice and pooling",
}
