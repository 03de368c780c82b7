"""The description of a family, with the answers that hold for Llama."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor
from torch.nn import Module

Config = transformers.PretrainedConfig
Fields = dict[str, Any]
LENGTH = 24  # tokens in each sequence that is compared
PLAIN = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")

# Sizes that differ from each other, so that a swapped axis shows.
COMMON = dict(
    hidden_size=40,
    intermediate_size=56,
    num_hidden_layers=3,
    num_attention_heads=4,
    vocab_size=90,
    max_position_embeddings=64,
    tie_word_embeddings=False,
)
GROUPED = COMMON | dict(num_key_value_heads=2, head_dim=12)

# Among a field's options, this leaves the field out of config.json.
ABSENT = "absent"
COMMON_OPTIONS = dict(tie_word_embeddings=[True, False, ABSENT], vocab_size=[90, 101])
GROUPED_OPTIONS = COMMON_OPTIONS | dict(num_key_value_heads=[1, 2, 4], head_dim=[12, 16, ABSENT])


@dataclass
class Flagship:
    """A published model."""

    name: str
    config: Fields
    billions: float  # of elements in its files, prediction layers included
    options: str  # the degrees at which people train it
    map_name: str = ""  # where its config has another map than the family's usual one


class Family:
    model_type = ""
    tiny: Fields = GROUPED
    # The values to try for each field that changes a tensor. A dot reaches into a sub-config.
    options: dict[str, list[Any]] = GROUPED_OPTIONS
    flagship: Flagship | None = None
    # Of the patterns that transformers keeps in float32, those whose tensors are published in 16 bits.
    widened_on_load: list[str] = []
    # Patterns that releases keep in float32, and transformers does not.
    published_in_float32: list[str] = []

    # Each is the options of one run of `megatron_cases/cases.py prove`.
    proofs: list[str] = []
    is_in_bridge = True
    runs_on_cpu = True
    args_suffice = True  # whether Megatron's own record of the model gives a config
    has_centred_norms = False

    def config(self, fields: Fields) -> Config:
        fields = {key: value for key, value in copy.deepcopy(fields).items() if key != "model_type"}
        return transformers.AutoConfig.for_model(self.model_type, **fields)

    def read_config(self, folder: Path) -> Config:
        return transformers.AutoConfig.from_pretrained(folder)

    def complete(self, fields: Fields) -> Fields:
        """Mends a random choice of options that do not go together."""
        return fields

    def auto_class(self) -> Any:
        has_tower = "vision_config" in self.tiny
        return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM

    def random_model(self, config: Config) -> Module:
        model = self.auto_class().from_config(config).bfloat16()
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = self.random_tensor(name, tensor.shape)
        return model

    def random_tensor(self, name: str, shape: torch.Size) -> Tensor:
        """In bfloat16, but for the routers' balancing biases, as in releases."""
        if name.endswith("e_score_correction_bias"):
            return 0.2 * torch.randn(shape)
        is_scale = "norm" in name and name.endswith("weight") and not self.has_centred_norms
        return (float(is_scale) + 0.2 * torch.randn(shape)).bfloat16()

    def ignored_tensors(self, config: Config) -> dict[str, Tensor]:
        """What releases have and transformers does not, such as a prediction layer. It also runs on the meta device."""
        return {}

    def as_released(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The flagship's tensors, if its files differ from what transformers saves."""
        return tensors

    def save(self, folder: Path, fields: Fields) -> None:
        config = self.config(fields)
        self.random_model(config).save_pretrained(folder)
        if ignored := self.ignored_tensors(config):
            safetensors.torch.save_file(read_tensors(folder) | ignored, folder / "model.safetensors", {"format": "pt"})

    def inputs(self, config: Config) -> dict[str, Tensor]:
        return dict(input_ids=torch.randint(config.get_text_config().vocab_size, (2, LENGTH)))

    def reference(self, folder: Path, inputs: dict[str, Tensor]) -> Any:
        """transformers' output, with logits and hidden states."""
        model = self.auto_class().from_pretrained(folder, config=self.read_config(folder), **PLAIN)
        return model(**inputs, use_cache=False, output_hidden_states=True)

    def prediction_states(self, folder: Path, tokens: Tensor, hidden: Tensor) -> Tensor:
        """The first prediction layer's output for all tokens but the last, from the model's last hidden state."""
        raise NotImplementedError(f"{self.model_type} has no answer for a prediction layer")

    def megatron_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Any]:
        positions = torch.arange(LENGTH).expand_as(inputs["input_ids"])
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return inputs | dict(position_ids=positions, attention_mask=mask)

    def trainer_flags(self, config: Config) -> Fields:
        """The flags that describe the model to Megatron-LM. True stands for a flag without a value."""
        rope = getattr(config, "rope_parameters", None) or {}
        return dict(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=getattr(config, "intermediate_size", None),
            num_attention_heads=config.num_attention_heads,
            vocab_size=config.vocab_size,
            normalization="RMSNorm",
            norm_epsilon=getattr(config, "rms_norm_eps", None),
            max_position_embeddings=config.max_position_embeddings,
            untie_embeddings_and_output_weights=not config.tie_word_embeddings,
            disable_bias_linear=True,
            swiglu=True,
            position_embedding_type="rope",
            rotary_base=int(rope.get("rope_theta", 10000)),
            rotary_percent=rope.get("partial_rotary_factor"),
            group_query_attention=True,
            num_query_groups=config.num_key_value_heads,
            kv_channels=getattr(config, "head_dim", None),
        )

    def prepare_megatron(self) -> None:
        """Runs in each rank before a model is built, to stand in for a kernel or to mend a fault of Megatron's."""

    def bridge(self, folder: Path) -> Any:
        from megatron.bridge import AutoBridge

        return AutoBridge.from_hf_pretrained(str(folder))

    def adjust_provider(self, provider: Any, config: Config) -> None:
        """Sets what Megatron-Bridge misses in the config."""


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    return tensors


def with_changes(fields: Fields, changes: Fields) -> Fields:
    """A copy with other values. A dot in a key reaches into a sub-config."""
    fields = copy.deepcopy(fields)
    for path, value in changes.items():
        *outer, key = path.split(".")
        inner = fields
        for step in outer:
            inner = inner.setdefault(step, {})
        if value == ABSENT:
            inner.pop(key, None)
        else:
            inner[key] = copy.deepcopy(value)
    return fields


def listed(marks: Iterable[bool]) -> str:
    """One mark for each layer, as Megatron-LM's flags take them."""
    return f"[{','.join(str(int(mark)) for mark in marks)}]"
