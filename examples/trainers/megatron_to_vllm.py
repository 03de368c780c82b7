"""torchrun --nproc-per-node 2 megatron_to_vllm.py LLAMA_FOLDER OUT ENGINE_URL THIS_HOST:PORT

Start the engine first, where mapc is installed too:

    VLLM_SERVER_DEV_MODE=1 vllm serve LLAMA_FOLDER -tp 2 --weight-transfer-config '{"backend": "mapc"}'
"""

import sys

import mapc
import mapc.vllm
import torch
import transformers
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

source, out, engine, address = sys.argv[1:]
torch.distributed.init_process_group()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
hf = transformers.AutoConfig.from_pretrained(source)
plan = mapc.compile("megatron.llama", hf, tp=2, set={"transformer_impl": "local"})

sizes = dict(num_layers=hf.num_hidden_layers, hidden_size=hf.hidden_size, ffn_hidden_size=hf.intermediate_size)
sizes |= dict(num_attention_heads=hf.num_attention_heads, num_query_groups=hf.num_key_value_heads)
llama = dict(
    normalization="RMSNorm", gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False
)
config = TransformerConfig(
    **sizes, **llama, tensor_model_parallel_size=2, use_cpu_initialization=True, hidden_dropout=0, attention_dropout=0
)
padded_vocab = 2 * plan.shapes()["output_layer.weight"][0]
spec = get_gpt_layer_local_spec(normalization="RMSNorm")
model = GPTModel(config, spec, padded_vocab, hf.max_position_embeddings, position_embedding_type="rope").cuda()
plan.load(model, source)

optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sender = mapc.vllm.Sender(plan, model, engine, address=address, workers=2)
mask = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1).cuda()
for step in range(2):
    # A real loop would train on what the engine has generated.
    tokens = torch.randint(hf.vocab_size, (2, 16), generator=torch.Generator().manual_seed(step)).cuda()
    optimizer.zero_grad()
    model(tokens, None, mask, labels=tokens).mean().backward()
    optimizer.step()
    sender.run()

plan.save(model, out)
plan.finish(out)
