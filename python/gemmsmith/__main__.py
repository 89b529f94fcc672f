"""`python -m gemmsmith` is the `gemmsmith` command."""

from gemmsmith._cli import main

raise SystemExit(main())
