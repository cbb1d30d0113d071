"""The JSON API. Each module of this package declares the endpoints of one subject (see `endpoints`).

An endpoint is called on a thread, with a client in the user's name.
"""

import importlib
import pkgutil

from chordal.web.endpoints import ENDPOINTS

__all__ = ["ENDPOINTS"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
