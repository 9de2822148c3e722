"""What the example scripts share: flags, variants, the sweep, costs and the comparison."""
