"""The parts of detect.py."""
