"""The parts of `chip_report.py`."""
