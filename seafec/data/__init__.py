"""Reading labels and splitting folders, for the adapters and examples."""
