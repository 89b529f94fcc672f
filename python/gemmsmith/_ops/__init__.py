"""The calls of `gemmsmith`. Each checks what only Python can get wrong, and names a recipe."""
