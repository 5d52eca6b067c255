# launcher train chats.jsonl --recipe examples/chat_lora.yaml --profile full_shard
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/chat_lora
max_length: 256
batch_size: 2
epochs: 2
lora_rank: 16
lora_dropout: 0.05
learning_rate: 5e-4
eval_fraction: 0.02
