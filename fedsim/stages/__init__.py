"""What happens to messages between `send` and `update`: faults, compression, privacy, robust rules."""
