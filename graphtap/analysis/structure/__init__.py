"""What a model is made of: its layer tree, its cost, and its diagram."""
