"""Our tables and YAML beside the libraries that could replace them, each in its own process."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.audit_dump import WRITE, measure

CARDS, NODES = 40_000, 250
_ROWS = f"rows = [(f'node-{{n}}', n % 8, 'NVIDIA L40S', 46068, n) for n in range({CARDS})]; "
_DATA = "import sys; data = open(sys.argv[1], 'rb').read(); "
CASES = {
    f"A table of {CARDS} cards": (
        _ROWS + "from gpuslice.cli.output import table; print(table('ABCDE', rows))",
        _ROWS + "import rich.table; t = rich.table.Table(*'ABCDE', box=None); "
        "[t.add_row(*map(str, row)) for row in rows]; rich.print(t)",
    ),
    f"A YAML dump of {NODES} nodes": (
        _DATA + "from gpuslice.files.documents import parse_documents; parse_documents(data, '')",
        _DATA + "import yaml; yaml.load(data, yaml.CSafeLoader)",
    ),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        dump, output = Path(name, "dump"), Path(name, "output")
        subprocess.run([sys.executable, "-c", WRITE.format("yaml", NODES), dump], check=True)
        for label, programs in CASES.items():
            ours, theirs = (measure(["-c", each, dump], output) for each in programs)
            print(
                f"{label}: ours {ours[0]:.1f} s and {ours[1]:.0f} MB; the library takes "
                f"{theirs[0] / ours[0]:.1f}x the time and {theirs[1] / ours[1]:.1f}x the memory"
            )


if __name__ == "__main__":
    main()
