"""Every way of changing what is stored goes through one Transaction. DatasetWriter is the plainest of them."""
