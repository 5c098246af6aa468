# Full training of an 8B Llama on samples of four million tokens, on one node of eight 80 GB GPUs with 2 TB of memory.
# Put your own text in data.path. docs/performance.md has its memory over a stub driver; it has not been run on GPUs.
#   ds-tp train configs/llama-8b-4m-tokens.yaml
model:
  name_or_path: meta-llama/Llama-3.1-8B
  overrides:
    max_position_embeddings: 4194304
    rope_scaling: {factor: 256.0}   # 32 times the model's own, as is the length
data:
  path: data/train/*.jsonl.gz
  seq_len: 4194304
train:
  steps: 100
  output_dir: runs/llama-8b-4m
  timeout_seconds: 36000            # a step of one document is expected to take hours
parallelism:
  cp: 8
  dp: 1
  activation_offload: true
deepspeed:
  train_batch_size: 1
  bf16: {enabled: true}
  zero_optimization:
    stage: 3
    offload_optimizer: {device: cpu}
  optimizer: {type: AdamW, params: {lr: 1e-5}}
wandb:
  project: ds-tp
