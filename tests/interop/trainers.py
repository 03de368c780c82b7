"""A tiny Llama in FSDP2, DeepSpeed and Megatron-Core, behind one interface. All compute the same loss."""

import mapc
import on_cpu
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

ADAM = dict(lr=0.01, betas=(0.8, 0.95), eps=1e-6)
DECAY = 0.1


def adamw(model, **options):
    """As in Megatron, vectors do not decay."""
    matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == is_matrix] for is_matrix in (True, False))
    groups = [dict(params=matrices, weight_decay=DECAY), dict(params=vectors, weight_decay=0.0)]
    return torch.optim.AdamW(groups, **ADAM, **options)


def mean_over_ranks(loss):
    loss = loss.detach().float()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


class Fsdp:
    def __init__(self, config, **_):
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for module in [*self.model.model.layers, self.model]:
            fully_shard(module)
        self.optimizer, self.plan = adamw(self.model), mapc.compile(f"hf.{config.model_type}", config)

    def loss(self, tokens):
        own = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        return F.cross_entropy(self.model(own[:, :-1]).logits.float().flatten(0, 1), own[:, 1:].flatten())

    def step(self, tokens):
        self.optimizer.zero_grad()
        (loss := self.loss(tokens)).backward()
        self.optimizer.step()
        return mean_over_ranks(loss)


class DeepSpeed(Fsdp):
    def __init__(self, config, zero, bf16=False, universal=False, **_):
        import deepspeed

        on_cpu.deepspeed()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        settings = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0,
            "bf16": {"enabled": bf16},
            "zero_optimization": {"reduce_bucket_size": 10**6, "stage3_param_persistence_threshold": 64} | zero,
            "checkpoint": {"load_universal": universal},
        }
        optimizer = adamw(model, fused=universal and zero["stage"] == 3)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        self.optimizer, self.plan = self.model.optimizer, mapc.compile(f"hf.{config.model_type}", config)

    def step(self, tokens):
        self.model.backward(loss := self.loss(tokens))
        self.model.step()
        return mean_over_ranks(loss)

    def load_natively(self, path):
        self.model.load_checkpoint(path)


class Megatron:
    def __init__(self, config, tp=1, pp=1, ep=1, bf16=False, distributed=True, **_):
        from megatron.core import parallel_state
        from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
        from megatron.core.transformer import TransformerConfig

        on_cpu.megatron()
        on_cpu.megatron_optimizer()
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
        self.mpu, self.dtype = parallel_state, torch.bfloat16 if bf16 else torch.float32
        experts = getattr(config, "num_local_experts", None)
        routing = dict(moe_router_topk=2, moe_router_load_balancing_type="none") if experts else {}
        own = TransformerConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=config.num_attention_heads,
            num_query_groups=config.num_key_value_heads,
            layernorm_epsilon=config.rms_norm_eps,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            hidden_dropout=0,
            attention_dropout=0,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            expert_model_parallel_size=ep,
            num_moe_experts=experts,
            params_dtype=self.dtype,
            pipeline_dtype=self.dtype,
            **routing,
        )
        self.module = GPTModel(
            own,
            get_gpt_layer_local_spec(experts, normalization="RMSNorm"),
            config.vocab_size,
            config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope",
            rotary_base=config.rope_parameters["rope_theta"],
        ).to(self.dtype)
        sharing = DistributedDataParallelConfig(use_distributed_optimizer=distributed, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(own, sharing, self.module)
        settings = OptimizerConfig(
            lr=ADAM["lr"],
            min_lr=0.0,
            adam_beta1=ADAM["betas"][0],
            adam_beta2=ADAM["betas"][1],
            adam_eps=ADAM["eps"],
            weight_decay=DECAY,
            clip_grad=0,
            bf16=bf16,
            params_dtype=self.dtype,
            use_distributed_optimizer=distributed,
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        # Megatron's scheduler would do this.
        for group in self.optimizer.param_groups:
            group["weight_decay"] = DECAY * group["wd_mult"]
        options = {"transformer_impl": "local"}
        self.plan = mapc.compile(f"megatron.{config.model_type}", config, tp=tp, pp=pp, ep=ep, set=options)

    def step(self, tokens):
        """One micro-batch, passed along the stages."""
        mpu, module = self.mpu, self.module
        own = tokens.chunk(mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
        length = own.shape[1] - 1
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        if not module.pre_process:
            received = torch.empty(length, len(own), module.config.hidden_size, dtype=self.dtype)
            dist.recv(received, mpu.get_pipeline_model_parallel_prev_rank())
            module.set_input_tensor(received.requires_grad_())
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        output, loss = self.model(own[:, :-1], None, mask, labels=own[:, 1:].contiguous()), torch.zeros(())
        if module.post_process:
            (loss := output.float().mean()).backward()
        else:
            dist.send(output.detach().contiguous(), mpu.get_pipeline_model_parallel_next_rank())
            dist.recv(
                gradient := torch.empty(output.shape, dtype=self.dtype), mpu.get_pipeline_model_parallel_next_rank()
            )
            output.backward(gradient)
        if not module.pre_process:
            dist.send(received.grad.contiguous(), mpu.get_pipeline_model_parallel_prev_rank())
        self.model.finish_grad_sync()
        self.optimizer.step()
        return mean_over_ranks(loss) * mpu.get_pipeline_model_parallel_world_size()

    def load_natively(self, path):
        from megatron.core import dist_checkpointing

        # Over torch's Adam, Megatron needs a first step to describe its optimizer, and stumbles over the steps' counts.
        [own] = self.optimizer.chained_optimizers
        fill, states = own._set_main_param_and_optimizer_states, lambda: own.optimizer.state.values()
        own._set_main_param_and_optimizer_states = lambda weight, tensors: fill(
            weight, tensors | {"step": next(iter(states()))["step"]}
        )
        self.step(torch.zeros(6, 4, dtype=torch.long))
        [folder] = map(str, path.glob("iter_*"))
        weights, metadata = self.module.sharded_state_dict(), dist_checkpointing.load_content_metadata(folder)
        wanted = {"model": weights, "optimizer": self.optimizer.sharded_state_dict(weights, True, metadata=metadata)}
        loaded = dist_checkpointing.load(wanted, folder)
        self.module.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])
        for state in states():
            state["step"] = state["step"].clone()


TRAINERS = {"fsdp": Fsdp, "deepspeed": DeepSpeed, "megatron": Megatron}
