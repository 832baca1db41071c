"""Routes and commands are found by being there: one module each."""

import pkgutil
from types import ModuleType


def module_names(package: ModuleType) -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(package.__path__))
