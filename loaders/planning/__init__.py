"""From a recipe's Fields to a CopyPlan: which stored bytes go where in a batch. It uses the index alone: no I/O."""
