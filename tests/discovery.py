"""Finds a package's classes, so that a contract test notices one that it does not cover."""

import importlib
import inspect
import pkgutil


def classes_in(package):
    """Every class that is defined in a module of the package."""
    names = [info.name for info in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    members = (inspect.getmembers(importlib.import_module(name), inspect.isclass) for name in names)
    return {kind for found in members for _, kind in found if kind.__module__ in names}
