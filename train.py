"""Run multi-reference alignment; `python train.py --help` lists the settings."""

from mra_torch.app.main import main

if __name__ == "__main__":
    main()
