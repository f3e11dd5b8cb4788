"""Fail unless a wheel contains exactly the tracked source and data files.

A file that pyproject.toml does not match is available in a checkout but missing from the wheel.
"""

import subprocess
import sys
from zipfile import ZipFile

SOURCE_DIRECTORIES = ["src/sea_eval", "attackers", "evaluators", "flows", "pipeline"]

tracked = subprocess.check_output(["git", "ls-files", *SOURCE_DIRECTORIES], text=True).splitlines()
expected = {f"sea_eval/{name.removeprefix('src/sea_eval/')}" for name in tracked}
actual = {name for name in ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
if actual != expected:
    sys.exit(f"missing: {sorted(expected - actual)}\nunexpected: {sorted(actual - expected)}")
print(f"The wheel contains all {len(expected)} files.")
