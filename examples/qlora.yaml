# launcher train chats.jsonl --recipe examples/qlora.yaml --profile recompute
# For a large model on small GPUs. With --profile low_memory the 4-bit weights wait in CPU memory.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/qlora
load_in_4bit: true
lora_rank: 16
max_length: 2048
batch_size: 1
gradient_accumulation_steps: 8
eval_fraction: 0.02
