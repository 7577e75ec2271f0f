"""The checks and hints of each build. Its solutions are the definitions in its file in examples/."""
