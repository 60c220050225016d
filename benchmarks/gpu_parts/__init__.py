"""The parts of gpu_report.py. Each runs as `python -m gpu_parts.NAME`, in a process of its own."""
