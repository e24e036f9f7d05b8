"""Runs benchmark sections, and prints Markdown tables: python benchmarks/run.py [section ...]."""

import argparse
import subprocess
import sys
from pathlib import Path

# Sections that are standalone scripts in this directory. Each runs in a new process.
SCRIPT_SECTIONS = ("real_tables", "limits", "many_shapes", "accuracy", "estimators")


def main() -> None:
    # Every worker imports this module. A top-level import would load TensorFlow into all of them.
    from sections import SECTIONS

    all_names = [*SECTIONS, *SCRIPT_SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"Default: {' '.join(all_names)}")
    names = parser.parse_args().sections or all_names
    for name in names:
        if name not in all_names:
            parser.error(f"Unknown section {name!r}. Expected one of: {', '.join(all_names)}.")

    for name in names:
        if name in SCRIPT_SECTIONS:
            print(f"\n## {name}\n", flush=True)
            subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
        else:
            print(f"\n## {name}: {SECTIONS[name].__doc__}")
            SECTIONS[name]()


if __name__ == "__main__":
    main()
