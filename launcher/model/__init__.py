"""Finding a model, building it stage by stage, and writing it out."""
