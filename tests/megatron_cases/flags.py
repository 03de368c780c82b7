"""A Hugging Face config as Megatron-LM's command line."""

from options import LENGTH, Options, config_of, family_of


def command_line(o: Options) -> list[str]:
    flags = family_of(o).trainer_flags(config_of(o))
    experts = bool(flags.get("num_experts"))
    flags |= dict(
        tensor_model_parallel_size=o.tp,
        pipeline_model_parallel_size=o.pp,
        expert_model_parallel_size=o.ep,
        expert_tensor_parallel_size=o.etp,
        pipeline_model_parallel_layout=o.layout,
        ckpt_format=o.format,
        make_vocab_size_divisible_by=o.vocab_multiple,
        transformer_impl="local" if o.local else None,
        moe_grouped_gemm=experts and not o.local and not o.sequential,
        moe_token_dispatcher_type="alltoall" if experts else None,
        sequence_parallel=o.tp > 1 and not o.local,
        tokenizer_type="NullTokenizer",
        seq_length=LENGTH,
        micro_batch_size=1,
        global_batch_size=12,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        no_save_rng=not o.rng,
        no_rope_fusion=True,
        no_masked_softmax_fusion=True,
        no_persist_layer_norm=o.local,
    )
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return words
