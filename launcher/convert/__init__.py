"""An axolotl or TRL config as a profile and a recipe. No key goes without a verdict."""
