"""Solve the private R and rewrite pybridge_impute/r/install/pins.csv.

Edit SPECS in pybridge_impute/r/install/pins.py, run `python tools/update_pins.py`, then run the
tests. Packages that are already pinned keep their builds, unless you pass --upgrade.
"""

import argparse
import asyncio
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from rattler import BuildString, GenericVirtualPackage, PackageName, Subdir, Version

from pybridge_impute.r.install.channel import Channel
from pybridge_impute.r.install.pins import PIN_FILE, PINNED_PLATFORM, SPECS, read_pins, write_pins

# The oldest system that conda-forge builds for, so that the pins also run on old clusters.
OLDEST_SYSTEM = {"__glibc": "2.17", "__linux": "3.10", "__unix": "0"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="allow pinned versions to change")
    existing_pins = [] if parser.parse_args().upgrade else read_pins()
    specs = [*SPECS, *(f"{pin.name} =={pin.version} {pin.build}" for pin in existing_pins)]
    system = [
        GenericVirtualPackage(PackageName(name), Version(version), BuildString("0"))
        for name, version in OLDEST_SYSTEM.items()
    ]
    channel = Channel(os.environ.get("PYBRIDGE_IMPUTE_MIRROR"))
    with TemporaryDirectory() as index_cache:
        pins = asyncio.run(
            channel.solve(specs, Path(index_cache), platform=Subdir(PINNED_PLATFORM), system=system)
        )
    write_pins(pins, PIN_FILE)
    print(f"Pinned {len(pins)} packages, {sum(pin.size for pin in pins) / 1e6:.0f} MB to download.")


if __name__ == "__main__":
    main()
