"""`python -m stepwell inspect` for a model's checkpoint. It needs no PyTorch."""

import contextlib
import json
import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

from stepwell import _native
from stepwell.checkpoint._manifest import FILES, name_of_table, no_checkpoint, of_rank
from stepwell.table import Progress, Table


def is_model_checkpoint(path: Path) -> bool:
    if path.is_dir():
        return (path / "checkpoint.json").exists() or (path / FILES).exists()
    return (path.parent / FILES).is_dir()


def describe(path: Path, progress: Progress) -> Iterator[tuple[str, object]]:
    """Reads all of the checkpoint, so it also finds damage. It holds one table at a time."""
    if not _native.checkpoint_exists(path):
        raise no_checkpoint(path)
    with contextlib.closing(_native.ModelReader(path, 0)) as reader:
        manifest, folder = json.loads(reader.manifest()), reader.path().absolute().parent
        tables = manifest["tables"]

        def stage(number: int) -> Progress:
            return lambda share: progress((number + share) / (1 + len(tables)))

        reader.verify(stage(0))
        dense = (each for label, each in manifest["tensors"].items() if label.startswith("model/"))
        yield "format", "Stepwell model checkpoint"
        yield "number", manifest["number"]
        yield "ranks", manifest["world_size"]
        yield "bytes", sum(manifest["files"].values())
        yield "elements of weights and buffers", sum(math.prod(t[0]["shape"]) for t in dense if t)
        for optimizer in of_rank(manifest["states"], 0)["optimizers"]:
            sizes = ((group["rule"], len(group["params"])) for group in optimizer["groups"])
            yield "optimizer", ", ".join(f"{rule!r} for {n} parameters" for rule, n in sizes)
        for index, saved in enumerate(tables):
            table = Table._wrap(reader.read_table(index, None, 0, 1, stage(1 + index)))
            name, where = name_of_table(saved["names"]), folder / FILES / saved["manifest"]
            if len(saved["ranks"]) < manifest["world_size"]:
                name += f" on ranks {saved['ranks']}"
            yield name, f"{len(table)} rows of dim {table.dim}, {table.dtype}, in {where}"
    extra = json.dumps(of_rank(manifest["extras"], 0)["value"])
    yield "extra, as stored", textwrap.shorten(extra[:1000], 300)
    own = f"checkpoint-{manifest['number']:06}.json"
    numbered = sorted((each.name for each in folder.glob("checkpoint-[0-9]*.json")), reverse=True)
    yield "earlier", ", ".join(name for name in numbered if name < own) or None
