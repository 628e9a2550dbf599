"""One file for each outsider that iterates a dataset or steers a Loader. None of them imports its library."""
