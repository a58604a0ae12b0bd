# The shape of Llama 3.1 8B, on sequences of 131,072 tokens: for 4 GPUs of 80 GB, or more.
extends: gpt_8b_gqa.yaml
model:
  rope_scaling: {type: llama3, factor: 8, original_max_position_embeddings: 8192}
parallel: auto
train:
  seq_length: 131072
  global_batch_size: 32
optimizer:
  lr: 3.0e-5
data:
  document_mask: true
