"""What `convert`, `inspect`, `check` and `diff` return. The fields are those that the command's `--json` prints."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from .errors import Diagnostic


class LargestError(TypedDict):
    """The weight that lost most by being quantised."""

    tensor: str
    relative: float


# `from` is a keyword, and so cannot be declared in a class.
_Source = TypedDict("_Source", {"from": str})


class Report(_Source):
    """What a conversion did, or would do."""

    input: str
    from_mesh: dict[str, int]
    from_axes: dict[str, int]
    choices: dict[str, Any]
    to: str
    mesh: dict[str, int]
    axes: dict[str, int]
    map_files: list[str]
    format: str
    output: str
    shapes_checked: bool
    tensors: int
    cast: int
    quantised: int
    largest_error: LargestError | None
    dequantised: int
    merged: int
    moments: int
    dropped: list[str]
    filled: list[str]
    carried: list[str]
    files_left: list[str]
    entries_left: list[str]
    files: int
    files_reused: int
    bytes: int
    seconds: float
    dry_run: bool
    warnings: list[dict[str, Any]]


@dataclass(frozen=True)
class _Printed:
    text: str = field(repr=False)
    warnings: list[Diagnostic]
    map_files: list[str]

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class TensorGroup:
    """Tensors whose names differ only in their numbers. `names` counts them, and `copies` their ranks too."""

    name: str
    dtype: str
    shape: list[int]
    names: int
    copies: int


@dataclass(frozen=True)
class Inspection(_Printed):
    """What a checkpoint is. `splits["megatron.llama"]["tp"]` has the degrees that this map can write."""

    store: str
    description: str
    mesh: dict[str, int]
    axes: dict[str, int]
    step: int | None
    model_type: str | None
    elements: int
    bytes: int
    dtypes: dict[str, int]
    tensors: list[TensorGroup]
    maps: list[str]
    splits: dict[str, dict[str, list[int]]]


@dataclass(frozen=True)
class Findings(_Printed):
    """What is wrong with a checkpoint or a map. It is true if there are no faults."""

    subject: str
    faults: list[Diagnostic]

    def __bool__(self) -> bool:
        return not self.faults


@dataclass(frozen=True)
class Distance:
    """How many elements differ, how many of them beyond the tolerance, and by how much at most."""

    unequal: int
    beyond: int
    largest: float | None


@dataclass(frozen=True)
class Difference:
    """One way in which some tensors differ. For `"rearranged"`, `detail` has the operations that turn A's into B's."""

    kind: Literal["only_in_a", "only_in_b", "renamed", "recast", "reshaped", "rearranged", "changed"]
    name: str
    tensors: list[str]
    detail: str
    exact: bool | None = None
    similarity: float | None = None
    similarity_as_stored: float | None = None
    confidence: Literal["certain", "high", "moderate"] | None = None
    distance: Distance | None = None


@dataclass(frozen=True)
class Diff(_Printed):
    """How two checkpoints differ. Ask `equal`: used as a condition, it could be read either way, and so raises."""

    equal: bool
    related: bool
    tensors_equal: int
    differences: list[Difference]

    def __bool__(self) -> bool:
        raise TypeError("a Diff is neither true nor false; use its `equal`")
