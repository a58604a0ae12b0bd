# The demo: a small Llama that learns Python source, byte by byte, in about a minute on two CPU cores.
model:
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 384
  num_attention_heads: 4
  num_query_groups: 2
  vocab_size: 256
train:
  steps: 300
  seq_length: 128
  global_batch_size: 16
  micro_batch_size: 8
  precision: fp32 # many CPUs are slow in bf16
  eval_every: 100
  eval_samples: 64
optimizer:
  lr: 3.0e-3
  warmup_steps: 20
data:
  train: demo
  valid: demo
checkpoint:
  every: 100
