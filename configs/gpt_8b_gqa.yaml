# The shape of Llama 3 8B, on any number of 80 GB GPUs. One alone also needs 90 GiB of host memory.
model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_attention_heads: 32
  num_query_groups: 8
  vocab_size: 128256
  rope_theta: 500000
parallel: auto # `mpcore plan` shows the choices; any key that you set is kept
train:
  steps: 1000
  seq_length: 8192
  global_batch_size: 128
optimizer:
  lr: 3.0e-4
data:
  train: demo # replace with a prefix from `mpcore preprocess`
