"""A covering sample of checkpoint_matrix.py."""

import random

import torch

import checkpoint_matrix as matrix
from checkpoint_routes import ROUTES
from checkpoint_trainers import TRAINERS
from layouts import LAYOUTS


def features(cell):
    """What the sample must have at least once."""
    saved, modes = cell.saved, (cell.saved.mode, cell.mode)
    if modes == matrix.CONTROL:
        return {("control", saved.route)}
    if saved.is_pinned:
        return {saved}
    found = {(modes, "from", saved.layout), (modes, "to", cell.layout)}
    if "bf16-int8" in modes:
        found.add((modes, saved.route))
    if set(modes) == {"bf16-int8"}:  # It has each encoding that PyTorch's tools cannot take.
        found |= {(saved.route, "from", saved.layout), (saved.route, "to", cell.layout)}
        found |= {(saved.layout, cell.layout, cell.ranks)}
    return found


def is_candidate(cell):
    if cell.saved.route in TRAINERS:  # test_attach_*.py start the trainers on ranks.
        return cell.saved.layout == cell.layout == "alone"
    if (cell.saved.mode, cell.mode) == matrix.CONTROL:  # torch.optim fails some others.
        return (cell.saved.layout, cell.layout) == ("fsdp2", "ddp")
    return not matrix.is_corrupt(cell.saved)


def sample():
    cells = list(filter(is_candidate, matrix.all_cells()))
    random.Random(0).shuffle(cells)
    uncovered, chosen = {cell: features(cell) for cell in cells}, []
    while uncovered:
        chosen.append(max(uncovered, key=lambda cell: len(uncovered[cell])))
        covered = uncovered[chosen[-1]]
        uncovered = {cell: rest for cell, old in uncovered.items() if (rest := old - covered)}
    return chosen


def test_a_covering_sample_loads_with_its_state_intact(tmp_path):
    cells = sample()
    assert {cell.layout for cell in cells} == set(LAYOUTS)
    assert {cell.saved.route for cell in cells} == {*ROUTES, *TRAINERS} - {"dcp-full-flatten"}
    assert {cell.saved.folder(None) for cell in cells if cell.saved.is_pinned} == set(
        matrix.PINNED.iterdir()
    )
    if torch.__version__ < "2.16":  # It cannot unpickle the pinned folders' .metadata.
        cells = [cell for cell in cells if not cell.saved.is_pinned]
    failed = matrix.failures(cells, tmp_path)
    assert not failed, "\n".join(f"{cell}: {error}" for cell, error in failed.items())
