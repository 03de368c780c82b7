"""Ai2's OLMo 2 and 3. OLMo-core trains them, so `test_other_trainers.py` has their proofs."""

from .family import ABSENT, COMMON, GROUPED_OPTIONS, Family


class Olmo2(Family):
    model_type = "olmo2"
    tiny = COMMON | dict(num_key_value_heads=2, eos_token_id=2)
    options = GROUPED_OPTIONS | dict(attention_bias=[True, False, ABSENT], num_key_value_heads=[1, 2, 4, ABSENT])
    proofs = []


class Olmo3(Olmo2):
    model_type = "olmo3"
    tiny = Olmo2.tiny | dict(num_hidden_layers=5, sliding_window=7)
