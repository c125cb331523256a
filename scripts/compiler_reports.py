"""What the chips' assemblers say of each Pallas kernel."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Reports(NamedTuple):
    spills: list[int]  # for each kernel: bytes on a GPU, and instructions on a TPU
    text: str  # ptxas's messages, and the PTX


@contextmanager
def folder_of_reports() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            MOSAIC_GPU_DUMP_PTX="1",
            MOSAIC_GPU_DUMP_PTXAS="1",
            MOSAIC_GPU_DUMP_TO=folder,
            LIBTPU_INIT_ARGS=f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final_bundles",
        )
        yield Path(folder)


def take_reports(folder: Path) -> Reports:
    """Empty the folder. The GPU compiler reports only once in a process on the same kernel."""
    spills = []
    texts = []
    for path in folder.iterdir():
        if path.suffix in (".ptx", ".ptxas"):
            texts.append(path.read_text())
            sizes = re.findall(r"(\d+) bytes spill (?:stores|loads)", texts[-1])
            spills += [sum(map(int, sizes))] if sizes else []
        elif re.search(r"_tpu[.\d]*-\d+-final_bundles\.txt$", path.name):
            spills.append(len(re.findall(r"\[vmem:\[#allocation\d+_spill", path.read_text())))
        path.unlink()
    return Reports(spills, "\n".join(texts))
