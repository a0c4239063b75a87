"""Users' matrix files."""
