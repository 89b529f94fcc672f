"""Where pip puts NVRTC and oneDNN. Run as a script, it prints a value for GEMMSMITH_LIBRARY_PATH."""

import os
import site
import sys

_NVRTC_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


def library_folders() -> list[str]:
    """The folders that exist, found without importing the packages that own them."""
    folders = [os.path.join(entry, folder) for folder in _NVRTC_FOLDERS for entry in sys.path if os.path.isabs(entry)]
    # oneDNN's wheel installs into the prefix, not into site-packages.
    prefixes = [sys.prefix, site.getuserbase()] if site.ENABLE_USER_SITE else [sys.prefix]
    folders += [os.path.join(prefix, "lib") for prefix in prefixes]
    return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]


if __name__ == "__main__":
    print(":".join(library_folders()))
