"""The layout of R's ``.Random.seed``."""

import numpy as np
from numpy.typing import NDArray

State = NDArray[np.int32]

WORD_COUNT = 624
# The first element, which encodes Mersenne-Twister, inversion and each sample.kind.
REJECTION, ROUNDING = 10403, 403
