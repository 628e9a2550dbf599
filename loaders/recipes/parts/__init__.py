"""Parts: each adds a few keys to a recipe's batch. `loaders.parts` has the public ones."""
