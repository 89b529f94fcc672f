"""Other libraries' calls, translated onto `gs.fuse`. Each module imports its framework when it is imported."""
