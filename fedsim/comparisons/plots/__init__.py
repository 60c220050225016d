"""From run folders to figures and the report."""
