"""The trail: from a text or a step back to raw rows, and from a record on to its steps."""
