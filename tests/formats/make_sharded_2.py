"""Makes `sharded-2/`, which holds what `sharded-1/` does, in format version 2.

Run `python -m tests.formats.make_sharded_2` with a commit that writes that version.
"""

import shutil

from tests.formats import make_1

FOLDER = make_1.SHARDED.with_name("sharded-2")

if __name__ == "__main__":
    from storages.distributed import checkpoints, connect

    assert checkpoints.VERSION == 2
    shutil.rmtree(FOLDER, ignore_errors=True)
    folder = shutil.copytree(make_1.SHARDED / "checkpoint", FOLDER / "checkpoint")
    with connect(), make_1.open_sharded(folder) as sharded:
        sharded.checkpoint()
