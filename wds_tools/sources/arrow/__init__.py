"""Tables in Parquet, Arrow IPC and Lance: which files hold rows, what their paths say, and what their cells hold."""
