# The shape of Mixtral 8x7B: 47B parameters, of which a token uses 13B. For 16 GPUs of 80 GB, or more.
extends: gpt_8b_gqa.yaml
model:
  vocab_size: 32000
  rope_theta: 1000000
  moe: {num_experts: 8, top_k: 2, aux_loss_weight: 0.01}
parallel: auto
train:
  seq_length: 4096
  global_batch_size: 256
