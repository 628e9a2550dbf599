"""Looking inside a dataset, or anyone's tars."""
