"""`python train_gpt.py --config configs/gpt_tiny.yaml` is `mpcore train --config configs/gpt_tiny.yaml`."""

import sys

from mpcore.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
