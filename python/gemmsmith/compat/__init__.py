"""Other libraries' calls, translated onto `gs.fuse`. Each subpackage imports its framework when it is imported."""
