"""Exceptions and warnings. Each carries the diagnostics that the command would print."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._spelling import in_python


@dataclass(frozen=True)
class Diagnostic:
    """What is wrong, the notes that support it, and the next step. `code`, `facts` and `spans` are for programs."""

    message: str
    notes: Sequence[str] = ()
    help: str | None = None
    is_warning: bool = False
    code: str = "notice"
    facts: Mapping[str, Any] = field(default_factory=dict, hash=False)
    spans: Sequence[Mapping[str, Any]] = ()

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Diagnostic":
        """From one of a report's `warnings`, or from what the command prints with `--json`."""
        return Diagnostic(**respelled(fields))

    def __str__(self) -> str:
        return "\n".join([self.message, *self.notes, *([f"help: {self.help}"] if self.help else [])])


class MapcError(Exception):
    """The base of all that mapc raises."""

    def __init__(self, text: str, diagnostics: Sequence[Diagnostic] = ()) -> None:
        super().__init__(text)
        self.diagnostics = list(diagnostics) or [Diagnostic(text)]


class UsageError(MapcError, ValueError):
    """The arguments cannot be honoured."""


class MapError(MapcError):
    """A map, plan or config is faulty, or does not fit the tensors."""


class CheckpointError(MapcError):
    """A checkpoint, or a model's live tensors, are damaged or incomplete."""


class StorageError(MapcError, OSError):
    """Reading or writing failed."""


class DeviceError(MapcError):
    """A GPU or its driver failed or is missing."""


class RankTimeoutError(MapcError, TimeoutError):
    """Some ranks did not do their part in time. The message names them."""


class MapcWarning(UserWarning):
    """Work went on, but the user should know."""


_KINDS: dict[str, type[MapcError]] = {
    "usage": UsageError,
    "map": MapError,
    "checkpoint": CheckpointError,
    "io": StorageError,
    "device": DeviceError,
    "timeout": RankTimeoutError,
}


def respelled(diagnostic: Mapping[str, Any]) -> dict[str, Any]:
    """With options named as Python's arguments."""
    message, notes, advice = diagnostic["message"], diagnostic["notes"], diagnostic["help"]
    texts = {"message": in_python(message), "notes": list(map(in_python, notes)), "help": advice and in_python(advice)}
    return {**diagnostic, **texts}


def from_native(details: str) -> MapcError:
    fields = json.loads(details)
    diagnostics = [Diagnostic.from_json(diagnostic) for diagnostic in fields["diagnostics"]]
    text = in_python(fields["text"].strip().removeprefix("error: "))
    return _KINDS.get(fields["kind"], MapcError)(text, diagnostics)


def warn(diagnostics: Iterable[dict[str, Any]]) -> None:
    for diagnostic in diagnostics:
        warnings.warn(str(Diagnostic.from_json(diagnostic)), MapcWarning, stacklevel=3)


def warn_of_training(message: str) -> None:
    """Of an optimizer or further state, which are handled several calls below the caller's `save` or `load`."""
    warnings.warn(message, MapcWarning, stacklevel=5)
