# launcher train books.txt --recipe examples/long_context.yaml --profile context_parallel \
#     --num_processes 3 --parallelism_config_cp_size 3
# The context size must divide the attention heads, of which this model has 9.
model: HuggingFaceTB/SmolLM2-135M
output_dir: runs/long_context
max_length: 8192
batch_size: 1
learning_rate: 2e-5
