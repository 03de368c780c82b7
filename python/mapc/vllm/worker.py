"""The weight-transfer backend that runs in each of vLLM's workers. It was checked with vLLM 0.35.0."""

from dataclasses import dataclass
from typing import Any

from torch.distributed import PrefixStore
from vllm import distributed, envs
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import direct

from .._meeting import check_group, give_up, join, open_store
from .._options import Size
from ..errors import UsageError
from ..plan import Plan, compile
from ..reshard import Reshard


@dataclass
class Meeting(WeightTransferInitInfo):  # type: ignore[misc]
    """In the group, the trainer's processes come first."""

    address: str
    number: int
    trainers: int
    workers: int
    backend: str
    map: str
    memory: Size
    timeout: float


class Receiver(WeightTransferEngine):  # type: ignore[misc]
    """During an update, vLLM shows each parameter as its loaders leave it. That is the form of the `vllm.*` maps."""

    init_info_cls, update_info_cls = Meeting, WeightTransferUpdateInfo
    supports_draft_weight_update = False
    _reshard: Reshard | None = None

    def init_transfer_engine(self, init_info: Meeting) -> None:
        parallel = self.parallel_config
        self._meeting, self._reshard = init_info, None
        own = parallel.data_parallel_index * parallel.world_size + parallel.rank
        rank, size = init_info.trainers + own, init_info.trainers + init_info.workers
        self._store = PrefixStore(str(init_info.number), open_store(init_info.address, False, init_info.timeout))
        try:
            if own >= init_info.workers:
                raise UsageError(f"the trainer expects {init_info.workers} workers, and the engine has more")
            check_group(rank, size, init_info.backend)
            self._check()
            self._plan = self._compile(init_info.map)
        except Exception as error:
            give_up(self._store, f"a worker of vLLM refuses: {error}")
            raise
        self._group = join(self._store, rank, size, init_info.backend, init_info.timeout)

    def _check(self) -> None:
        parallel = self.parallel_config
        advice = "send it whole tensors from mapc.Buckets"
        if not direct.reloads_directly(self.model):
            raise UsageError(f"this engine reloads layer by layer, as with LoRA or offloading; {advice}")
        if self.model_config.quantization:
            raise UsageError(f"this engine's weights are quantised; {advice}, with `quantize_like`")
        if parallel.enable_eplb or parallel.expert_placement_strategy != "linear":
            raise UsageError(f"this engine does not keep its experts in order; {advice}")
        if parallel.data_parallel_size > 1 and self.model_config.is_moe:
            raise UsageError(f"this engine spreads its experts over data-parallel ranks; {advice}")

    def _compile(self, name: str) -> Plan:
        if not name.replace(".", "_").isidentifier():
            raise UsageError(f"{name!r} is not the name of a built-in map")
        parallel = self.parallel_config
        options: dict[str, Any] = {}
        if parallel.enable_expert_parallel:
            options["enable_expert_parallel"] = True
        if envs.VLLM_PP_LAYER_PARTITION:
            options["pp_layer_partition"] = [int(count) for count in envs.VLLM_PP_LAYER_PARTITION.split(",")]
        tp, pp = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        return compile(name, self.model_config.hf_config, tp=tp, pp=pp, set=options)

    def start_weight_update(self) -> None:
        reload.start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # A reshard waits for its own stream, so the base class's wait for the whole device is not needed.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: WeightTransferUpdateInfo) -> None:
        # Buffers, such as the scales of an FP8 cache, stay as they are.
        named = self.model.named_parameters(remove_duplicate=False)
        parameters = {name: parameter for name, parameter in named if name in self.model._ckpt_param_names}
        try:
            self._reshard = self._reshard or self._plan_reshard(parameters)
            self._reshard.run()
        except Exception as error:
            give_up(self._store, f"a worker of vLLM has failed: {error}")
            raise
        for name in parameters:
            direct.mark_loaded(self.model, name)

    def _plan_reshard(self, parameters: dict[str, Any]) -> Reshard:
        rank = {"tp": distributed.get_tp_group().rank_in_group, "pp": distributed.get_pp_group().rank_in_group}
        limits: dict[str, Any] = dict(memory=self._meeting.memory, timeout=self._meeting.timeout)
        return Reshard(None, self._plan, target=parameters, target_rank=rank, group=self._group, **limits)

    def finish_weight_update(self) -> None:
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._reshard = self._group = self._store = None
