"""Adapters made by PEFT. The right answer for a merge is what the unmerged model computes."""

import json

import peft
import torch
import transformers

TOKENS = torch.arange(48).view(2, 24) * 7 % 90


def load(folder, auto=transformers.AutoModelForCausalLM):
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def lora_config(**options):
    return peft.LoraConfig(**dict(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj", "down_proj"]) | options)


def as_if_trained(model):
    """A new adapter changes nothing, so everything that would train is moved."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    return model.eval()


def adapted(base, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(1)
    return as_if_trained(peft.get_peft_model(load(base, auto), lora_config(**options)))


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def outputs(model, **inputs):
    with torch.no_grad():
        return model(**inputs or dict(input_ids=TOKENS)).logits


def assert_close(got, wanted):
    assert (got - wanted).abs().max() < 1e-4 * wanted.abs().max()
