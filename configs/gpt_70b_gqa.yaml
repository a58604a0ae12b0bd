# The shape of Llama 3 70B. Its state is 1.1 TB, so it needs 16 GPUs of 80 GB, or 8 and 750 GiB of host memory.
extends: gpt_8b_gqa.yaml
model:
  num_layers: 80
  hidden_size: 8192
  ffn_hidden_size: 28672
  num_attention_heads: 64
parallel: auto
train:
  global_batch_size: 512
optimizer:
  lr: 1.5e-4
