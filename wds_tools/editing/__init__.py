"""Making a revision or a dataset out of what is already stored: edits, repack, copy and index."""
