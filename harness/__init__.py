"""Reference models and checks that both the tests and the tools use. It is not shipped."""
