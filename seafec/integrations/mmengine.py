"""Import this to run MMEngine 0.10 and mmcv 2.1, which look for compiled ops with a function that Python 3.14 lacks."""

import importlib.util
import pkgutil

vars(pkgutil).setdefault("find_loader", importlib.util.find_spec)
