"""Settings: their declarations, and how flags, files and keywords become them. Nothing imports torch."""
