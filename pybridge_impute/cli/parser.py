"""The argument parser. It imports no slow module, so that --help is fast."""

from argparse import ArgumentParser
from typing import Any

from .._version import __version__
from ..core.method_names import list_method_names
from ..studies import STUDIES

# Name: (module of scikit-learn, class, parameters).
CLASSIFIERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "logistic": ("linear_model", "LogisticRegression", {"max_iter": 1000}),
    "naive_bayes": ("naive_bayes", "GaussianNB", {}),
    "tree": ("tree", "DecisionTreeClassifier", {}),
    "forest": ("ensemble", "RandomForestClassifier", {}),
    "boosting": ("ensemble", "HistGradientBoostingClassifier", {}),
}
MODELS = (
    *("lm", "glm", "coxph", "finegray", "survreg", "lmer", "glmer", "polr", "multinom"),
    *("mmrm", "geeglm", "svyglm", "svycoxph"),
)
# The options of pool that are passed to with_.
MODEL_OPTIONS = (
    *(
        "family",
        "link",
        "weights",
        "frequency_weights",
        "subset",
        "cluster",
        "strata",
        "fpc",
        "waves",
    ),
    *("corstr", "dist", "reml"),
)
_METHODS_HELP = (
    f"Methods: {', '.join(list_method_names())}. Parameters go in brackets, as in 'vim_knn(k=3)' "
    "or 'mice(method=pmm, maxit=20)'."
)
_DATA_HELP = (
    "a csv, tsv, Excel, ods, parquet, feather, rds, rda, SPSS, Stata or SAS file, which may be "
    "compressed, or the name of one of R's data sets, such as airquality or mice::boys"
)
_AUDIT_WARNING = (
    "The script runs with your permissions, in a temporary copy of its directory. That guards "
    "against accidents, not against malicious code: audit only code that you trust."
)
_COLUMNS: dict[str, Any] = {"metavar": "COLUMNS", "action": "append"}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="pybridge-impute",
        description="R's mice, VIM, missForest and naniar, together with scikit-learn's imputers.",
        epilog="Try: pybridge-impute compare airquality",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, summary, epilog in (
        (
            "explore",
            _add_explore_options,
            "summarise the missing values, and test whether they are random",
            None,
        ),
        ("impute", _add_impute_options, "impute the missing values of a table", _METHODS_HELP),
        (
            "pool",
            _add_pool_options,
            "impute several times, fit a model to each, and pool",
            _METHODS_HELP,
        ),
        (
            "compare",
            _add_compare_options,
            "mask observed values, and rank methods by their errors",
            _METHODS_HELP,
        ),
        (
            "cross-check",
            _add_cross_check_options,
            "test whether two imputers give the same results",
            _METHODS_HELP,
        ),
        (
            "validate",
            _add_validate_options,
            "bootstrap a risk model, imputing inside each resample",
            _METHODS_HELP,
        ),
        (
            "reproduce",
            _add_reproduce_options,
            "rerun a published study, and report which results replicate",
            None,
        ),
        (
            "audit",
            _add_audit_options,
            "run an R script or repository, and check its conclusions",
            _AUDIT_WARNING,
        ),
        (
            "setup",
            _add_setup_options,
            "install R and compile the Python engine now, or add R packages",
            None,
        ),
        ("doctor", _add_doctor_options, "check the R installation, and suggest fixes", None),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        add_options(commands.add_parser(name, help=summary, description=description, epilog=epilog))
    return parser


def _add_explore_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_output_directory(parser)
    _add_read_options(parser)


def _add_impute_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_method_options(parser, "mice")
    add = parser.add_argument
    add("-m", type=int, help="write this many imputations, stacked and numbered in a column .imp")
    add("-o", "--output", metavar="FILE", help="default: DATA_METHOD.csv in the current directory")
    add(
        "--r-script",
        metavar="DIRECTORY",
        help="also write an R script that imputes the same values",
    )
    add("--mids", metavar="FILE", help="also write an rds file that holds a mids object for R")
    _add_role_options(parser)
    _add_read_options(parser, can_drop=False)


def _add_pool_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("-f", "--formula", required=True, help="as in R, such as 'Ozone ~ Temp + Wind'")
    add("--exponentiate", action="store_true", help="report odds, rate or hazard ratios")
    add("--conf-level", type=float, default=0.95, metavar="LEVEL", help="default: 0.95")
    _add_method_options(parser, "mice")
    add("-m", type=int, help="the number of imputations (default: 5)")
    help_text = "a directory, .docx or .tex file for a report, or a .csv file for the table only"
    add("-o", "--output", metavar="DIRECTORY|FILE", help=help_text)
    add = parser.add_argument_group("the model").add_argument
    add("--model", choices=MODELS, help="default: inferred from the formula and --family")
    add("--family", help="for a generalised model, such as binomial")
    add("--link", help="such as probit")
    add("--weights", metavar="EXPRESSION", help="a column, or an expression such as '1 / p'")
    add("--frequency-weights", action="store_true", help="confirm that the weights are counts")
    add("--subset", metavar="EXPRESSION", help="the rows to fit, such as 'age > 8'")
    add("--cluster", metavar="COLUMN", help="a survey's sampling units, or geeglm's clusters")
    add("--strata", metavar="COLUMN", help="a survey's strata")
    add("--fpc", metavar="COLUMN", help="a survey's population sizes")
    add("--waves", metavar="COLUMN", help="for geeglm and mmrm: each row's visit")
    add("--corstr", help="for geeglm: independence (the default), exchangeable or ar1")
    add("--dist", help="for survreg, such as lognormal (default: weibull)")
    add("--ml", dest="reml", action="store_false", default=None, help="for lmer, instead of REML")
    _add_role_options(parser)
    _add_read_options(parser)


def _add_compare_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("--methods", help="separated by commas (default: mean,median,knn,iterative,vim_knn,mice)")
    add("--mechanism", help="one or more of mcar (the default), mar, mnar, sample, prodna, ...")
    add("--rate", help="one or more fractions to mask, such as 0.1,0.3 (default: 0.2)")
    add("--by", choices=("cells", "rows"), help="what the rate is a fraction of (default: cells)")
    add("--columns", **_COLUMNS, help="mask values only in these columns")
    add("--repeats", type=int, metavar="N", help="default: 20, and down to 3 for large tables")
    add("--outcome", metavar="COLUMN", help="also compare by the AUC of predicting this")
    add("--classifiers", help=f"for --outcome: one or more of {', '.join(CLASSIFIERS)}")
    add("--test", metavar="DATA", help="for --outcome: an external table to test on")
    add("-f", "--formula", help="also compare by the bias and coverage of this model")
    add("--family", help="for --formula: fit a glm of this family")
    _add_engine_and_seed(parser)
    _add_jobs_option(parser)
    _add_output_directory(parser, resumes=True)
    _add_role_options(parser)
    _add_read_options(parser)


def _add_cross_check_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("a", metavar="A", nargs="?", default="mice", help="the reference method (default: mice)")
    add("b", metavar="B", nargs="?", help="the method to check (default: A's Python engine)")
    add("--seeds", type=int, metavar="N", help="the maximum number of runs of each (default: 160)")
    add(
        "--margin",
        type=float,
        help="the equivalence margin, in units of A's spread over seeds (default: 0.25)",
    )
    _add_seed_option(parser)
    _add_jobs_option(parser)
    _add_output_directory(parser)
    _add_role_options(parser)
    _add_read_options(parser)


def _add_validate_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA_HELP)
    add("--outcome", required=True, metavar="COLUMN", help="a column with two values")
    add("--positive", metavar="VALUE", help="the value that is the event (default: the later one)")
    add("--predictors", **_COLUMNS, help="default: every other usable column")
    add("--auxiliary", **_COLUMNS, help="columns that help to impute, but are not in the model")
    add("--classifier", help=f"{', '.join(CLASSIFIERS)} (default: unpenalised logistic regression)")
    add("--resamples", type=int, metavar="N", help="default: 500")
    _add_method_options(parser, "vim_knn")
    _add_jobs_option(parser)
    _add_output_directory(parser, resumes=True)
    _add_role_options(parser)
    _add_read_options(parser)


def _add_reproduce_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    studies = "; ".join(f"{name}: {help_text.rstrip('.')}" for name, help_text in STUDIES.items())
    add("study", metavar="STUDY", choices=STUDIES, help=studies.replace("%", "%%"))
    add("--data", metavar="DATA", help="a table to use instead of the study's default")
    add("--outcome", metavar="COLUMN", help="its outcome, for a study that has one")
    add("--repeats", type=int, metavar="N", help="fewer repeats are faster, but less precise")
    _add_set_option(parser, "another option of the study")
    _add_seed_option(parser)
    _add_jobs_option(parser)
    add(
        "-o",
        "--output",
        metavar="DIRECTORY",
        help="a directory, .docx or .tex file (default: STUDY-report)",
    )
    _add_read_options(parser)


def _add_audit_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="PATH", help="an .R, .Rmd or .qmd file, or a repository of them")
    add("-o", "--output", metavar="DIRECTORY", help="the output directory (default: PATH-audit)")
    help_text = "a file or directory that the script reads from another location; may be repeated"
    add("--data", action="append", default=[], metavar="PATH", help=help_text)
    add("--root", metavar="DIRECTORY", help="the directory to copy (default: the project's)")
    help_text = "a command-line argument of the scripts; may be repeated"
    add("--arg", action="append", default=[], dest="arguments", metavar="VALUE", help=help_text)
    help_text = "the R packages to run with, such as mice=3.13, or an renv.lock file"
    add("--r-environment", nargs="+", metavar="PACKAGE", help=help_text)
    add("--old-r", action="store_true", help="use the defaults of R 3.5 and mice 3.11")
    add("--timeout", type=float, metavar="SECONDS", help="the script's time limit (default: 3600)")
    add(
        "--budget",
        type=float,
        metavar="SECONDS",
        help="the time for reruns with other seeds and repairs (default: 300)",
    )


def _add_setup_options(parser: ArgumentParser) -> None:
    parser.add_argument("packages", metavar="PACKAGE", nargs="*", help="R packages on conda-forge")
    parser.add_argument("--force", action="store_true", help="reinstall")


def _add_doctor_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--remove",
        nargs="+",
        default=(),
        metavar="ENVIRONMENT",
        help="delete these R environments, by the names that doctor lists, or all",
    )


def _add_method_options(parser: ArgumentParser, default: str) -> None:
    parser.add_argument("--method", default=default, help=f"see below (default: {default})")
    _add_set_option(parser, "a parameter of the method, such as k=3")
    parser.add_argument(
        "--verbatim", action="store_true", help="R's unmodified result, with no repairs"
    )
    _add_engine_and_seed(parser)


def _add_set_option(parser: ArgumentParser, help_text: str) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=help_text)


def _add_engine_and_seed(parser: ArgumentParser) -> None:
    help_text = (
        "for mice, vim_knn and missforest; python needs no R, and is far faster; auto is python "
        "if it supports the options (default: r, but auto for compare and validate)"
    )
    parser.add_argument("--engine", choices=("r", "python", "auto"), type=str.lower, help=help_text)
    _add_seed_option(parser)


def _add_seed_option(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="as R's set.seed; the seed used is reported")


def _add_jobs_option(parser: ArgumentParser) -> None:
    help_text = (
        "the number of workers; results do not depend on it (default: one per core, up to 8)"
    )
    parser.add_argument("-j", "--jobs", type=int, metavar="N", help=help_text)


def _add_output_directory(parser: ArgumentParser, *, resumes: bool = False) -> None:
    help_text = "the directory for report.html and CSV tables"
    if resumes:
        help_text += ", from which an interrupted run resumes"
    help_text += "; or a .docx or .tex file"
    parser.add_argument("-o", "--output", metavar="DIRECTORY|FILE", help=help_text)


def _add_role_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("roles (separate COLUMNS by commas)").add_argument
    add("--never-impute", **_COLUMNS, help="do not impute these, such as an outcome")
    add(
        "--not-predictors", **_COLUMNS, help="do not use these as predictors, such as an identifier"
    )
    add("--categorical", **_COLUMNS, help="treat these numeric columns as categorical")
    add(
        "--real-values",
        action="append",
        metavar="[COLUMNS=]NUMBER",
        help="treat this number as observed, although it resembles a missing-value code",
    )
    add(
        "--not-applicable",
        nargs=3,
        action="append",
        default=[],
        metavar=("COLUMN", "OTHER", "VALUE"),
        help="COLUMN stays empty where OTHER is VALUE, as in: menopause sex male",
    )


def _add_read_options(parser: ArgumentParser, *, can_drop: bool = True) -> None:
    add = parser.add_argument_group("reading the file").add_argument
    add(
        "--na",
        action="append",
        metavar="[COLUMNS=]CODE",
        help="a code for a missing value; may be repeated",
    )
    add("--zero", action="append", metavar="[COLUMNS=]WORD", help="a word for 0, such as none")
    add("--text", **_COLUMNS, help="read these as text")
    add("--sep", help="the separator: one character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark")
    add("--encoding", help="for text that is not Unicode, such as cp1252")
    add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    add("--header-row", type=int, metavar="N", help="the line with the names, or 0 for none")
    add("--first-row", type=int, metavar="N", help="the first line of data, below the header")
    add("--last-row", type=int, metavar="N", help="the table's last line")
    add("--pad-rows", action="store_true", help="pad lines with too few cells with missing values")
    add("--sheet", help="a sheet, or a table in an rda or zip file, by name or number")
    if can_drop:
        add("--drop", **_COLUMNS, help="exclude these columns")
