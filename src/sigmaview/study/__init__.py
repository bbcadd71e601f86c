"""Grids of settings and seeds: run them, keep small result files, and draw the paper's tables and figures."""
