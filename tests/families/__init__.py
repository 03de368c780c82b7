"""What the tests know of each model family. A file here holds the families of one lineage."""

import importlib
import pkgutil

from .family import Family


def find_families() -> dict[str, Family]:
    found = {}
    for file in pkgutil.iter_modules(__path__):
        for kind in vars(importlib.import_module(f"{__name__}.{file.name}")).values():
            if isinstance(kind, type) and issubclass(kind, Family) and kind.model_type:
                found[kind.model_type] = kind()
    return dict(sorted(found.items()))


FAMILIES = find_families()
