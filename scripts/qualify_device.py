"""Check, tune and measure this machine's device, from a checkout. See docs/qualifying.md."""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    started = time.monotonic()  # Importing torch is part of the budget.
    checkout = Path(__file__).resolve().parent.parent
    sys.path.insert(0, str(checkout / "src"))
    from foretune.autotune.qualify.run import main

    raise SystemExit(main(checkout / "examples" / "triton_mlp.py", started))
