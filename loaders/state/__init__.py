"""Saved states: a cursor and the description of its run, and a migration for each earlier version."""
