"""One training step of each model of transformers whose custom autograd functions need no extra kernels."""

import os

import torch
import transformers as hf

device = os.environ["DEV"]
torch.manual_seed(0)

small = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
reformer = hf.ReformerConfig(
    vocab_size=64, hidden_size=16, attention_head_size=8, num_attention_heads=2, feed_forward_size=32,
    attn_layers=["local", "lsh"], axial_pos_shape=[4, 4], axial_pos_embds_dim=[8, 8], lsh_attn_chunk_length=4,
    local_attn_chunk_length=4, num_buckets=2, is_decoder=True, hash_seed=0, hidden_dropout_prob=0.0,
    local_attention_probs_dropout_prob=0.0,
)  # fmt: skip
models = [
    hf.BloomForCausalLM(hf.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)),
    hf.PhimoeForCausalLM(hf.PhimoeConfig(num_key_value_heads=2, num_local_experts=4, **small)),
    hf.RecurrentGemmaForCausalLM(hf.RecurrentGemmaConfig(lru_width=16, **small)),
    hf.YosoForMaskedLM(hf.YosoConfig(**small)),
    hf.ReformerModelWithLMHead(reformer),
]
tokens = torch.randint(3, 64, (2, 16)).to(device)
for model in models:
    options = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    loss = model.to(device).train()(input_ids=tokens, labels=tokens, **options).loss
    loss.backward()
    print(f"{type(model).__name__} loss {loss.item():.3g}")

torch.manual_seed(0)  # Reformer reseeds the generators from entropy
convolutions = {"conv_dim": [8, 8], "conv_stride": [4, 2], "conv_kernel": [4, 2], "num_conv_pos_embedding_groups": 2}
speech = hf.SEWDModel(hf.SEWDConfig(mask_time_prob=0.0, num_conv_pos_embeddings=4, **convolutions, **small))
loss = speech.to(device).train()(torch.randn(2, 128).to(device)).last_hidden_state.sin().mean()
loss.backward()
print(f"SEW-D loss {loss.item():.3g}")
