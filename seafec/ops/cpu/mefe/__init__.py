"""MEFE on the CPU. `steps` lists the launches of both passes."""
