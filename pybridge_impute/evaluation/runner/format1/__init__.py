"""Reading the run directories of release 0.1.0.

Such a directory has one digest, of the objects that its tasks shared. To check whether a call is
the one that wrote it, this package describes those objects as that release built them. Its strings
and rules are therefore part of the format, and must not follow changes elsewhere.
"""

from .columns import find_compared_columns
from .matching import DIGEST_MISMATCH_HINT, PARAMETERS, matches_manifest
from .records import migrate_manifest, migrate_value

__all__ = [
    "DIGEST_MISMATCH_HINT",
    "PARAMETERS",
    "find_compared_columns",
    "matches_manifest",
    "migrate_manifest",
    "migrate_value",
]
