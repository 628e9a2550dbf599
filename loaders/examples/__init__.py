"""The examples of one split: what is known of each, the order that they come in, and stand-ins for damaged ones."""
