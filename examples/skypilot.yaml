# Two spot machines with 8 GPUs each. After a preemption the new ones resume from the bucket.
# It has not run on a cloud. Set the bucket, and run it from a checkout: sky jobs launch skypilot.yaml
num_nodes: 2
resources:
  accelerators: H100:8
  use_spot: true
workdir: .
setup: pip install '.[s3]'
run: |
  launcher train s3://your-bucket/data.txt --model HuggingFaceTB/SmolLM2-135M \
      --profile hybrid_shard --device cuda --output_dir s3://your-bucket/run --resume --save_minutes 10 \
      --num_machines "$SKYPILOT_NUM_NODES" --machine_rank "$SKYPILOT_NODE_RANK" \
      --num_processes "$((SKYPILOT_NUM_NODES * SKYPILOT_NUM_GPUS_PER_NODE))" \
      --main_process_ip "$(head -n 1 <<< "$SKYPILOT_NODE_IPS")"
