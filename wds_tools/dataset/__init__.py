"""An opened revision: its tables as their indexes and edits describe them. Nothing here writes."""
