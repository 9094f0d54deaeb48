"""The history encoder: a causal Transformer, its KV cache and its pretraining."""
