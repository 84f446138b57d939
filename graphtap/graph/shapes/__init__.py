"""Types, symbolic shapes and the roles of axes, inferred before any run."""
