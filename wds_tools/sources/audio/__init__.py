"""Encoded audio as people have it: how long it really is, mending its headers, and cutting segments from it."""
