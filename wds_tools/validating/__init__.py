"""Checking datasets, and anyone's tars."""
