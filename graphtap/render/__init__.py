"""Results and models, laid out for people."""
