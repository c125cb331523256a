"""The parts of `gpu_budget.py`."""
