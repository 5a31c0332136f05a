"""`python -m trilith`."""

from trilith._cli import main

main()
