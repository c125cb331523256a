"""What a row of the budget must keep to."""

from collections.abc import Iterator, Mapping
from typing import Any

MOST_HOST_READS = 10
# How much a figure may grow from the stored one. Releases of XLA differ a little.
SLACK = {
    "launches_per_layer": 1.0,
    "host_reads": 1.0,
    "launches": 1.05,
    "bytes_over_floor": 1.05,
    "weight_bytes_copied": 1.05,
    "page_bytes_copied": 1.05,
}


def targets(row: Mapping[str, Any]) -> dict[str, int]:
    """A T4 runs no kernels, so XLA gathers its keys and expands weights for a batch."""
    if row["card"] == "t4":
        expands = row["weights"] in ("fp8", "int4") and row["batch"] > 1
        return {} if expands else {"weight_bytes_copied": 0}
    plain = 14 if row["card"] == "h100" else 20
    targets = {
        "launches_per_layer": plain if row["weights"] == "bfloat16" else 30,
        "host_reads": MOST_HOST_READS,
        "weight_bytes_copied": 0,
    }
    gathers = row["weights"] == "gemma4_full"  # The GPU's kernel takes no heads of 512.
    return targets if gathers else targets | {"page_bytes_copied": 0}


def problems(row: Mapping[str, Any], stored: Mapping[str, Any] | None) -> Iterator[str]:
    for name, target in targets(row).items():
        if row[name] > target:
            yield f"{name} is {row[name]:,}, over the target of {target}"
    if stored is None:
        yield "no row is stored; pass --write"
        return
    for name, slack in SLACK.items():
        if row[name] > slack * stored[name]:
            yield f"{name} grew from {stored[name]:,} to {row[name]:,}"
