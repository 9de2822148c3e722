"""The parts of classify.py and demo.py."""
