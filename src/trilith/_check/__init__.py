"""Known-answer checks of every kernel on one GPU."""
