"""Each folder that is named after a commit has what that release stored, and is never written again."""

from pathlib import Path

RELEASES = [Path(__file__).parent / commit for commit in ("f464595", "f8d9e82")]
