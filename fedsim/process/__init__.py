"""What the parent and its child processes share: their start, their signs of life and their messages."""
