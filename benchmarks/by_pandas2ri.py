"""Print the seconds in which rpy2's own converter takes a table into R. R's Python runs this."""

import sys
import time

import numpy as np
import pandas as pd
from rpy2 import robjects
from rpy2.robjects import pandas2ri

values = np.fromfile(sys.argv[1]).reshape(-1, int(sys.argv[2]))
table = pd.DataFrame(values).add_prefix("x")
with (robjects.default_converter + pandas2ri.converter).context():
    robjects.globalenv["data"] = table.head()
    start = time.perf_counter()
    robjects.globalenv["data"] = table
    print(time.perf_counter() - start)
