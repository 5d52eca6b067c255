"""A sweep is a loop: python examples/sweep.py DATA [MODEL]. `launcher list` then shows the runs."""

import sys

import launcher

data, model = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:2]
runs = [
    launcher.fit(
        data,
        profile="full_shard",
        model=model,
        run_name=f"sweep-{rate:g}",
        learning_rate=rate,
        lora_rank=8,
        batch_size=1,
        max_steps=10,
        eval_fraction=0.05,
        resume=True,  # so that running this again goes on where it stopped
    )
    for rate in (1e-4, 1e-3)
]
best = min(runs, key=lambda run: run.best_eval_loss)
print(f"{best.name} is best, with eval loss {best.best_eval_loss:.4f}: {best.model_path}")
