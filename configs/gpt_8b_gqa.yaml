# The shape of Llama 3 8B, laid out for 80 GB GPUs: 4 of them, or any larger even number.
model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_attention_heads: 32
  num_query_groups: 8
  vocab_size: 128256
  rope_theta: 500000
parallel:
  tp: 2
train:
  steps: 1000
  seq_length: 8192
  global_batch_size: 128
  micro_batch_size: 1
optimizer:
  lr: 3.0e-4
data:
  train: demo # replace with a prefix from `mpcore preprocess`
