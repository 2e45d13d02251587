"""Runs clang-tidy on every source of ours that the given build folders compile."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def tidy(source: str, build: str) -> bool:
    # The commands are GCC's: Clang lacks some of its warnings, and its folder with omp.h.
    extra = ["--extra-arg=-Wno-unknown-warning-option", f"--extra-arg=-idirafter{GCC_HEADERS}"]
    command = ["clang-tidy", "--quiet", "-p", build, *extra, source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout, result.stderr)
    return result.returncode == 0


GCC_HEADERS = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()

builds: dict[str, str] = {}
for folder in sys.argv[1:]:
    # Clang refuses this option of GCC's, so it gets a copy of the commands without it.
    commands = Path(folder, "compile_commands.json").read_text()
    commands = re.sub(r"-mtune-ctrl=[\w^]+", "-mtune=generic", commands)
    (copy := Path(folder, "tidy")).mkdir(exist_ok=True)
    (copy / "compile_commands.json").write_text(commands)
    for entry in json.loads(commands):
        if "site-packages" not in entry["file"] and not entry["file"].endswith(".cu"):
            builds.setdefault(entry["file"], str(copy))
with ThreadPoolExecutor(os.cpu_count()) as pool:
    passed = list(pool.map(tidy, builds, builds.values()))
print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
sys.exit(not all(passed))
