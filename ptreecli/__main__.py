"""The process behind the `ptree` command."""

import gc
import os


def run() -> None:
    # Large trees are many small objects and no garbage.
    gc.set_threshold(100_000, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Our own threads keep the cores busy.
    # Once glibc has freed this much at once, it keeps smaller blocks instead of mapping each anew.
    bytes(8 << 20)
    try:
        from ptreecli.cli.main import main

        main(prog_name="ptree")
    except KeyboardInterrupt:  # Before any command began.
        raise SystemExit(130) from None
    finally:
        gc.freeze()  # Or Python would search them all for garbage on its way out.


if __name__ == "__main__":
    run()
