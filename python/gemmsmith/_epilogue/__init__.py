"""Turns users' Python functions into epilogues, and notices when what they compute changes."""
