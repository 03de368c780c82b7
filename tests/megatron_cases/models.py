"""Builds, saves and loads a model as Megatron-LM, Megatron-Bridge and verl do."""

import os
import re
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from flags import command_line
from options import Options, config_of, family_of
from torch.nn import Module
from without_gpu import Absent

# Under --saved-args, these still come from the command line.
ABOUT_THE_RUN = (
    r"^(load|no_load_.*|rank|world_size|bf16|fp16|seq_length|tokenizer_type|sequence_parallel|ckpt_format)$"
    r"|_dtype$|_fusion$|_parallel_size$|_shards$|_batch_size|dropout$|persist_layer_norm$|dispatcher_type$"
)


def trainer_model(o: Options, words: list[str], for_training: bool = False) -> list[Module]:
    """This rank's chunks, built as Megatron-LM builds them from a command line."""
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, arguments, checkpointing, global_vars, training

    def parsed(words: list[str]) -> Options:
        with mock.patch("sys.argv", ["pretrain", *words]):
            return arguments.parse_args()

    args = parsed(words)
    unset = {key: value for key, value in vars(parsed([])).items() if value != getattr(args, key)}
    arguments.validate_args(args)
    if o.saved_args and args.load:
        saved = unset | vars(checkpointing._load_base_checkpoint(args.load, args, rank0=True)[0]["args"])
        vars(args).update({key: value for key, value in saved.items() if not re.search(ABOUT_THE_RUN, key)})
    global_vars.set_global_variables(args)
    describe = (
        argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    )
    config = describe(args)
    config.transformer.share_embeddings_and_output_weights = config.share_embeddings_and_output_weights  # for Bridge
    sharing = training.get_megatron_ddp_config(args) if for_training else None
    return config.get_builder_cls()(config).build_distributed_models(
        ProcessGroupCollection.use_mpu_process_groups(), ddp_config=sharing, wrap_with_ddp=for_training
    )


def bridge_model(o: Options, dtype: torch.dtype, load: bool) -> list[Module]:
    """This rank's chunks, built by Megatron-Bridge's provider for the family."""
    provider = bridge(o).to_megatron_provider(load_weights=load)
    provider.tensor_model_parallel_size, provider.pipeline_model_parallel_size = o.tp, o.pp
    provider.expert_model_parallel_size, provider.expert_tensor_parallel_size = o.ep, o.etp
    provider.params_dtype = provider.pipeline_dtype = provider.autocast_dtype = dtype
    provider.bf16 = dtype == torch.bfloat16
    if not load:  # kernels that leave the weights alone
        provider.apply_rope_fusion = provider.moe_permute_fusion = provider.cross_entropy_loss_fusion = False
    family_of(o).adjust_provider(provider, config_of(o))
    provider.finalize()
    return provider.provide_distributed_model(wrap_with_ddp=False)


def bridge(o: Options) -> Any:
    return family_of(o).bridge(o.hf)


def save_with_trainer(o: Options) -> None:
    from megatron.core.utils import unwrap_model
    from megatron.training import checkpointing, get_args

    config = config_of(o)
    chunks = trainer_model(o, [*command_line(o), "--bf16", "--save", str(o.ckpt), "--save-interval", "10"])
    if not family_of(o).is_in_bridge:
        import mbridge

        converter = mbridge.AutoBridge.from_config(config)
        converter.vocab_size, converter.padded_vocab_size = config.vocab_size, get_args().padded_vocab_size
        converter.make_vocab_size_divisible_by = o.vocab_multiple * o.tp
        converter.load_weights(unwrap_model(chunks), str(o.hf))
    else:
        bridge(o).load_hf_weights(chunks)
    checkpointing.save_checkpoint(10, chunks, None, None, 0)


def save_with_bridge(o: Options) -> None:
    bridge(o).save_megatron_model(bridge_model(o, torch.bfloat16, load=True), o.ckpt)


def save_with_import(o: Options) -> None:
    """Megatron-Bridge's one-call import, which runs on one rank and also saves the tokenizer."""
    import tokenizers
    from megatron.bridge import AutoBridge

    words = {f"w{n}": n for n in range(config_of(o).vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w1").save_pretrained(o.hf)
    AutoBridge.import_ckpt(str(o.hf), o.ckpt)


def save_with_verl(o: Options) -> None:
    sys.modules["verl.workers.engine"] = Absent("engines")
    from verl.trainer.config import CheckpointConfig
    from verl.utils.checkpoint import megatron_checkpoint_manager as manager

    make_folder = manager.local_mkdir_safe  # returns an absolute path, which .metadata would record
    manager.local_mkdir_safe = lambda path: os.path.relpath(make_folder(path))
    chunks, config = bridge_model(o, torch.bfloat16, load=True), config_of(o)
    contents = CheckpointConfig(save_contents=["model", "extra"], load_contents=["model", "extra"])
    manager.MegatronCheckpointManager(
        SimpleNamespace(model=SimpleNamespace(path=str(o.hf))),
        contents,
        config,
        chunks[0].config,
        "actor",
        chunks,
        config.architectures[0],
        config,
        torch.bfloat16,
        config.tie_word_embeddings,
        None,
        None,
        None,
        False,
        use_dist_checkpointing=True,
        bridge=bridge(o),
        provider=chunks[0].config,
    ).save_checkpoint(str(o.ckpt), global_step=10)


WRITERS = {"trainer": save_with_trainer, "bridge": save_with_bridge, "import": save_with_import, "verl": save_with_verl}


def load(o: Options) -> list[Module]:
    from megatron.core import dist_checkpointing
    from megatron.training import checkpointing

    if o.writer == "trainer":
        words = [*command_line(o), "--load", str(o.ckpt), "--no-load-optim", "--no-load-rng"]
        if o.ep > 1 and (o.etp or o.tp) > 1:  # the other dispatcher gathers unequal parts, which gloo cannot
            words += ["--moe-token-dispatcher-type", "allgather"]
        chunks = trainer_model(o, words)
        spoil(chunks)
        checkpointing.load_checkpoint(chunks, None, None)
        return chunks
    [chunk] = chunks = bridge_model(o, torch.float32, load=False)
    spoil(chunks)
    if not any(o.ckpt.rglob(".metadata")):
        own_file = checkpointing.get_checkpoint_name(str(o.ckpt), 0, release=True)
        left = chunk.load_state_dict(torch.load(own_file, weights_only=False)["model"], strict=False)
        # Megatron-Bridge's own loader also passes over absent extra state.
        assert not left.unexpected_keys and all("_extra_state" in key for key in left.missing_keys), left
        return chunks
    folder = o.ckpt / "model/dist_ckpt" if o.writer == "verl" else next(o.ckpt.rglob(".metadata")).parent
    chunk.load_state_dict(dist_checkpointing.load({"model": chunk.sharded_state_dict()}, str(folder))["model"])
    return chunks


def spoil(chunks: list[Module]) -> None:
    """Make sure that a weight which is not loaded cannot pass."""
    for chunk in chunks:
        for parameter in chunk.parameters():
            parameter.fill_(7.0)
