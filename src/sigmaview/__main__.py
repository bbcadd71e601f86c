"""`python -m sigmaview`, which is also how torchrun starts it."""

from sigmaview.cli.main import main

main()
