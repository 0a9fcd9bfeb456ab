"""What the scripts share. Importing it finds the package in this checkout, and the definitions in its tests."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:] = [str(ROOT), *sys.path, str(ROOT / "tests")]


def parser(description: str) -> argparse.ArgumentParser:
    """With the flag that every script has."""
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("--small", action="store_true", help="rehearse at a tiny size, on the CPU, with no download")
    return flags
