"""Compiled plans: loading, saving and converting a trainer's live tensors."""

import functools
import json
import os
from collections.abc import Mapping, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import _launch, _memory, _native, adapters
from ._adam import LiveAdam
from ._files import average as average
from ._files import convert as convert
from ._holding import AXES, Bound, Held, Holding, stream_of, warn_if_immutable
from ._options import Path, Size, adapter_options, config_text, folders, further_axes, options, takes_first
from ._training import Training
from .adapters import deepspeed, megatron, optimizers
from .errors import UsageError, warn

Rank = Mapping[str, int]
StateDict = Mapping[str, Any]

# One thread, so that saves reach storage in order. Python waits for it before exiting.
_writer = ThreadPoolExecutor(1, "mapc-save")


def compile(
    map: Path,
    config: Any = None,
    *,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    vp: int = 1,
    etp: int | None = None,
    axes: Mapping[str, int] | None = None,
    set: Mapping[str, Any] | None = None,
    maps: Path | Sequence[Path] = (),
) -> "Plan":
    """Compile a map for one model and the framework's degrees.

    `map` is a name, a file or a map's text, and `maps` has folders of your own maps.
    `config` is a dict, a path or a transformers config.
    `etp` is the experts' tensor-parallel degree, and `axes` has those of any axes that the map declares.
    `set` holds what the command's `--set` takes.
    """
    mesh = json.dumps({"tp": tp, "pp": pp, "ep": ep, "vp": vp})
    further = json.dumps(further_axes(etp, axes))
    plan = Plan(_native.Plan(map, config_text(config), mesh, further, json.dumps(dict(set or {})), folders(maps)))
    warn(plan._facts["warnings"])
    return plan


class Plan:
    """A map compiled for one model and mesh. Make one with `mapc.compile` or `Plan.read`.

    A `model` is a torch module, a framework's engine or wrapper, a dict of tensors, or a list of those for
    virtual stages. A `rank` is a dict such as `{"tp": 1, "pp": 0}`, with `"dp"` for data-parallel copies.
    It is taken from the framework if it is not given.
    """

    def __init__(self, native: _native.Plan) -> None:
        self._native = native
        self._facts = json.loads(native.facts())

    @staticmethod
    def read(path: Path) -> "Plan":
        """Read a `.plan` file."""
        return Plan(_native.Plan.read(path))

    def write(self, path: Path) -> None:
        """Write a `.plan` file."""
        self._native.write(path)

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return _unpickle, (self._native.to_bytes(),)

    def __repr__(self) -> str:
        return f"<mapc.Plan {self._facts['map']} {self.mesh}>"

    @property
    def mesh(self) -> dict[str, int]:
        """The framework's degrees, and those of further axes unless they have their defaults."""
        return {**self._facts["mesh"], **self._facts["axes"]}

    def inverse(self) -> "Plan":
        """The plan whose `apply` goes the other way."""
        return Plan(self._native.inverse())

    def shapes(self, rank: Rank | None = None) -> dict[str, tuple[int, ...]]:
        """The tensors that the framework has on a rank, and with `"vp"` in one of its virtual stages."""
        rank = self._located(rank or {})
        rank = {axis: rank.get(axis, 0) for axis in AXES}
        tensors = json.loads(self._native.tensors(json.dumps(rank)))
        return {slot["name"]: tuple(shape) for slot, shape in tensors if slot["rank"].get("vp", 0) == rank["vp"]}

    def _holding(self, model: Any, rank: Rank | None, is_target: bool) -> Holding:
        holding = adapters.holding(model, rank, self.mesh, is_target)
        if is_target:
            warn_if_immutable(holding.tensors, stacklevel=4)
        holding.coordinates = holding.place or {}
        holding.place = self._located(holding.coordinates)
        return holding

    def _located(self, place: Rank) -> dict[str, int]:
        """With the `tp` and `ep` by which the plan knows the process at these coordinates."""
        if self._facts["is_plain"]:
            return dict(place)
        coordinates = {axis: at for axis, at in place.items() if axis in self.mesh}
        return {**place, "tp": 0, "ep": 0, **json.loads(self._native.rank(json.dumps(coordinates)))}

    def _ranks(self) -> list[dict[str, int]]:
        processes = [dict.fromkeys(AXES, 0) | rank for rank in json.loads(self._native.ranks())]
        return [rank | {"vp": vp} for vp in range(self.mesh["vp"]) for rank in processes]

    def _training(self, model: Any, holding: Holding, optimizer: Any, state: StateDict | None) -> Training:
        place = holding.place or {}
        if optimizer is None and state is None:
            return Training(None, {}, None, 1)
        copies = place.get("copies")
        if copies is None:
            world = _launch.distributed().get_world_size() if _launch.distributed() else 1
            copies = max(1, world // (len(self._ranks()) // self.mesh["vp"] * place.get("shards", 1)))
        arrangement = adapters.arrangement(model, holding)
        if optimizer is None:
            return Training(None, {}, state, copies, arrangement)
        is_shared_out = any(map(megatron.is_distributed, optimizers.members(optimizer)))

        @functools.cache
        def first_rank(axes: tuple[str, ...]) -> dict[str, int]:
            # Where the experts are cut as all else is, the plan has no axis for them.
            own = {
                "tp" if axis == "etp" and axis not in self.mesh else axis: holding.coordinates.get(axis, 0)
                for axis in axes
            }
            return {axis: at for axis, at in self._located(own).items() if axis in AXES}

        def home(weight: Held) -> dict[str, int]:
            rank = first_rank(megatron.axes_of_state(weight.parameter)) if is_shared_out else holding.process()["rank"]
            return rank | weight.rank

        adam = LiveAdam(optimizer, holding, home)
        return Training(adam, optimizers.own_state(model, optimizer), state, copies, arrangement)

    def load(
        self,
        model: Any,
        path: Path,
        *,
        optimizer: Any = None,
        state: MutableMapping[str, Any] | None = None,
        rank: Rank | None = None,
        source: str | None = None,
        maps: Path | Sequence[Path] = (),
        drop: Sequence[str] = (),
        dequantize: bool = False,
        memory: Size | None = None,
        threads: int | None = None,
    ) -> None:
        """Fill the live tensors in place from any checkpoint that mapc reads. Only this rank's share is read.

        `source` is the command's `--from`, and `maps` has folders of your own maps that the checkpoint may need.
        `drop` names tensors, on either side, that the map has no rule for.
        With `dequantize`, the checkpoint may be a quantised one. An `optimizer` gets its moments, master weights,
        step and settings. Each object in `state` gets what was saved under its name, and plain values are replaced.
        """
        holding = self._holding(model, rank, is_target=True)
        bound, training = Bound(holding.tensors), self._training(model, holding, optimizer, state)
        given = options(
            source=source,
            maps=folders(maps),
            drop=drop,
            dequantize=dequantize,
            memory=memory,
            threads=threads,
            stream=stream_of(bound),
        )
        process = json.dumps(holding.process())
        try:
            found, saved = self._native.load(path, bound.native, training.to_load(), process, given)
        except BaseException:
            training.undo()
            raise
        resumed = json.loads(found)
        warn(resumed["warnings"])
        adapters.after_load(model, resumed["step"], optimizer is not None)
        training.restore(resumed, saved)
        if optimizer is not None:
            deepspeed.warn_of_scheduler(model, state or {})

    def _save_arguments(
        self, model: Any, optimizer: Any, state: StateDict | None, rank: Rank | None, save_id: object, **given: Any
    ) -> tuple[object, "_native._Part", str]:
        """The first keeps the tensors alive."""
        holding = self._holding(model, rank, is_target=False)
        bound, training = Bound(holding.tensors), self._training(model, holding, optimizer, state)
        given["dtype"] = given["dtype"] or holding.save_dtype
        given |= adapter_options(model) if given["lora"] else {}
        part = bound.native, training.to_save(), json.dumps(holding.process()), _save_id(save_id)
        return (bound, training), part, options(stream=stream_of(bound), **given)

    def save(
        self,
        model: Any,
        path: Path,
        *,
        optimizer: Any = None,
        state: StateDict | None = None,
        rank: Rank | None = None,
        save_id: object = None,
        dtype: Any = None,
        keep_dtype: Sequence[str] = (),
        drop: Sequence[str] = (),
        lora: str | None = None,
        sync: bool = True,
        memory: Size | None = None,
        threads: int | None = None,
    ) -> None:
        """Write this rank's part, and return once it is safe. Nothing is gathered, and no rank waits for another.

        Give a `save_id`, such as the step, if several saves go to one path. For a PEFT model, `lora` says whether
        `finish` is to leave the `"adapter"` or its `"merge"`. To resume later, give the `optimizer`, and in `state`
        anything further by name, such as a scheduler or the step. Every process then has to call it.
        """
        _alive, part, given = self._save_arguments(
            model,
            optimizer,
            state,
            rank,
            save_id,
            dtype=dtype,
            keep_dtype=keep_dtype,
            drop=drop,
            lora=lora,
            sync=sync,
            memory=memory,
            threads=threads,
        )
        warn(json.loads(self._native.save(path, part, given)))

    def save_async(
        self,
        model: Any,
        path: Path,
        *,
        optimizer: Any = None,
        state: StateDict | None = None,
        rank: Rank | None = None,
        save_id: object = None,
        dtype: Any = None,
        keep_dtype: Sequence[str] = (),
        drop: Sequence[str] = (),
        lora: str | None = None,
        sync: bool = True,
        memory: Size | None = None,
        threads: int | None = None,
    ) -> "Future[None]":
        """As `save`, but return once this rank's tensors are copied to host memory. Ask the future for any error."""
        # An earlier snapshot is written first, so that at most one is held.
        _writer.submit(int).result()
        _alive, part, given = self._save_arguments(
            model,
            optimizer,
            state,
            rank,
            save_id,
            dtype=dtype,
            keep_dtype=keep_dtype,
            drop=drop,
            lora=lora,
            sync=sync,
            memory=memory,
            threads=threads,
        )
        snapshot = self._native.snapshot(path if "://" in str(path) else os.path.abspath(path), part, given)
        return _writer.submit(lambda: warn(json.loads(snapshot.write())))

    def finish(
        self,
        path: Path,
        *,
        timeout: float = 600,
        save_id: object = None,
        dtype: Any = None,
        keep_dtype: Sequence[str] = (),
        replicas: str = "equal",
        max_shard_size: Size | None = None,
        sync: bool = True,
        memory: Size | None = None,
        threads: int | None = None,
    ) -> None:
        """Leave a Hugging Face folder at `path`, or raise `RankTimeoutError`, naming the ranks that have not saved.

        Any process may call it, or all of them.
        """
        given = options(
            timeout=timeout,
            dtype=dtype,
            keep_dtype=keep_dtype,
            first_replica=takes_first(replicas),
            max_shard_size=max_shard_size,
            sync=sync,
            memory=memory,
            threads=threads,
        )
        report = json.loads(self._native.finish(path, _save_id(save_id), given))
        warn(report["warnings"] if report else [])

    def apply(
        self,
        state_dicts: StateDict | Sequence[StateDict],
        *,
        out: StateDict | Sequence[StateDict] | None = None,
        dtype: Any = None,
        keep_dtype: Sequence[str] = (),
        dequantize: bool = False,
        quantize: str | None = None,
        keep: Sequence[str] = (),
        drop: Sequence[str] = (),
        replicas: str = "equal",
        threads: int | None = None,
    ) -> Any:
        """Gather, split and rename in memory, into new tensors or into those of `out`.

        The framework's side is a list of state dicts, with tp changing fastest, then ep, pp and vp.
        With further axes, a stage's processes are in the order of the map's grid.
        The other side is one state dict. `dequantize` goes by the `quantization_config` in the plan's config.
        """
        whole = [dict.fromkeys(AXES, 0)]
        sources, ranks = (self._ranks(), whole) if self._facts["gathers"] else (whole, self._ranks())
        held, targets = _on_ranks(state_dicts, sources), [] if out is None else _on_ranks(out, ranks)
        warn_if_immutable(targets, stacklevel=3)
        inputs, outputs = Bound(held), [] if out is None else [Bound(targets)]
        made: list[dict[str, Any]] = [{} for _ in ranks]

        def allocate(described: str) -> _native.Tensors:
            if out is None:
                for slot, kind, shape in json.loads(described):
                    rank = ranks.index(dict.fromkeys(AXES, 0) | slot["rank"])
                    made[rank][slot["name"]] = _memory.empty_like(held[0].data, shape, kind)
                outputs.append(Bound(_on_ranks(made, ranks)))
            return outputs[0].native

        given = options(
            dtype=dtype,
            keep_dtype=keep_dtype,
            dequantize=dequantize,
            quantize=quantize,
            keep=keep,
            drop=drop,
            first_replica=takes_first(replicas),
            threads=threads,
            stream=stream_of(inputs, *outputs),
        )
        warn(json.loads(self._native.apply(inputs.native, allocate, given)))
        return out if out is not None else made[0] if self._facts["gathers"] else made


def _unpickle(contents: bytes) -> Plan:
    return Plan(_native.Plan.from_bytes(contents))


def _save_id(name: object) -> str:
    return json.dumps({"name": None if name is None else str(name), "run": _launch.run_id()})


def _on_ranks(state_dicts: StateDict | Sequence[StateDict], ranks: list[dict[str, int]]) -> list[Held]:
    dicts = [state_dicts] if isinstance(state_dicts, Mapping) else list(state_dicts)
    if len(dicts) != len(ranks) or not all(isinstance(tensors, Mapping) for tensors in dicts):
        raise UsageError(
            f"this side of the plan has {len(ranks)} ranks, and needs a state dict for each, but has {len(dicts)} items"
        )
    pairs = zip(dicts, ranks, strict=True)
    return [
        Held(name, value, rank=rank)
        for tensors, rank in pairs
        for name, value in tensors.items()
        if _memory.is_tensor(value)
    ]
