"""R's imputers from Python, beside scikit-learn's, in one harness.

The public names are in ``__init__.pyi``. Each loads on first use, so that importing the package,
and the command's help, take no time.
"""

import sys

import lazy_loader

from ._pickles import MovedModuleFinder

sys.meta_path.append(MovedModuleFinder())
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
