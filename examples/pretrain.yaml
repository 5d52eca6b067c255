# launcher pretrain data.txt --recipe examples/pretrain.yaml --profile full_shard
model: HuggingFaceTB/SmolLM2-135M  # only its config and its tokenizer are used
output_dir: runs/pretrain
max_length: 256
batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 6e-4
lr_scheduler_type: cosine
warmup_steps: 0.05
adam_beta2: 0.95
weight_decay: 0.1
save_steps: 500
