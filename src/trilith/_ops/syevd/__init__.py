"""The symmetric eigenproblem."""
