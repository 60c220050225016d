"""The built-in models, and the building of a user's own."""
