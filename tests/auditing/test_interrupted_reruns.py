"""An R session that ends between the reruns. The data is synthetic."""

CODE = """
library(mice)
set.seed(1)
d <- data.frame(x = rnorm(60), y = c(scale(rnorm(40)) + 2.1 / sqrt(40), rep(NA, 20)))
counter <- new.env()
imp <- mice(d, method = "norm", m = 5, maxit = 1)
{
  counter$run_count <- sum(counter$run_count, 1)
  if (counter$run_count > 14) tools::pskill(Sys.getpid())
  pool(with(imp, lm(y ~ 1)))
}
"""


def test_audit_withholds_borderline_verdict_if_r_exits_during_reruns(run_audit):
    (row,) = run_audit(CODE, budget=600).result.conclusions.itertuples()
    assert row.verdict == "not checked"
    assert "too large for a verdict" in row.reason
