# The shape of Llama 3.2 1B, on any number of GPUs of 24 GB or more.
model:
  num_layers: 16
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_attention_heads: 32
  num_query_groups: 8
  vocab_size: 128256
  tie_embeddings: true
  rope_theta: 500000
parallel: auto
train:
  steps: 1000
  seq_length: 4096
  global_batch_size: 128
optimizer:
  lr: 4.0e-4
data:
  train: demo # replace with a prefix from `mpcore preprocess`
