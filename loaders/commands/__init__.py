"""The commands of shardify that need torch."""
