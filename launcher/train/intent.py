"""What a recipe means for the run that its folder may hold already."""

from pathlib import Path

from launcher.checkpoint.claiming import Intent
from launcher.config.recipe import Recipe
from launcher.model.stored import StoredModel
from launcher.runs.folder import RunFolder


def intent_of(recipe: Recipe, stored: StoredModel | None = None) -> Intent:
    base = [("adapter's model", stored.name)] if stored and stored.adapter else []
    saved = (RunFolder(Path(recipe.output_dir)).record() or {}).get("recipe", {})
    steering = (key for key, each in recipe.declarations.items() if each.steers and key in saved)
    return Intent(
        *(recipe.resume, recipe.overwrite_output_dir, recipe.resume_from_checkpoint),
        inputs=[*recipe.inputs(), *base],
        writes_samples=bool(recipe.eval_samples),
        steers_anew=any(
            recipe.given(k) and getattr(recipe, k) != saved[k]["value"] for k in steering
        ),
    )
