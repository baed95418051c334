"""`python -m fp8lightning`: the same program as train.py."""

from fp8lightning.app.cli import main

if __name__ == "__main__":
    main()
