# launcher train data.txt --recipe examples/finetune.yaml --profile full_shard
model: HuggingFaceTB/SmolLM2-135M
output_dir: runs/finetune
max_length: 256
batch_size: 2
learning_rate: 1e-4
lr_scheduler_type: cosine
weight_decay: 0.1
eval_fraction: 0.01
