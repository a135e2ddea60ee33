"""Other tools, each set up to do as nearly as it can what our statistics probe does.
`make build/peers` installs them outside the environment; only this package can import them."""

import sys
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / "build/peers"

if not INSTALLED.is_dir():
    sys.exit("the tools to compare with are not installed; run `make build/peers`")
sys.path.append(str(INSTALLED))
