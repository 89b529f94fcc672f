"""The layers as functions, on one rank or many."""
