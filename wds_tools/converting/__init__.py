"""From a source to a dataset: scan, plan, write, commit."""
