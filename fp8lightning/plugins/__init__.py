"""Lightning plugins: precision, strategies and callbacks."""
