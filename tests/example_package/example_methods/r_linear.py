from dataclasses import dataclass

import pybridge_impute as pbi


@dataclass(kw_only=True, eq=False, repr=False)
class RLinear(pbi.RMethod):
    """A straight line between neighbouring rows, by R's approx. Categories take the earlier row.

    Parameters
    ----------
    steps : bool, default False
        Whether numbers take the earlier row too.
    """

    steps: bool = False

    packages = ("stats",)
    function = """function(data, method) {
      data[] <- lapply(data, function(x) {
        seen <- which(!is.na(x))
        if (is.numeric(x)) return(approx(seen, x[seen], seq_along(x), method, rule = 2)$y)
        x[approx(seen, seen, seq_along(x), "constant", rule = 2)$y]
      })
      data
    }"""

    def r_arguments(self, job):
        return {"method": "constant" if self.steps else "linear"}
