"""How time and peak memory grow with the number of images: python benchmarks/scaling.py PARQUET_FOLDER

The images are streamed from Parquet. They are the given ones, repeated with quarter turns so that they stay distinct.
The network is small (8 px), so that the figures show the plumbing and not the backbone.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import save
from PIL import Image

from sigmaview.data import PixelRule, open_images, read_batches, row_batches

COUNTS = (20_000, 200_000)
SMALL = ["--backbone", "convnet", "--size", "8", "--set", "storage=stream"]
TRAINING = [
    "--recipe",
    "scratch",
    "--epochs",
    "1",
    "--set=views.count=2",
    "--set=batch_size=512",
    "--set=turn_weight=0",
]


def write_shards(source, folder, count):
    def encoded(pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        return {"bytes": file.getvalue(), "path": None}

    folder.mkdir()
    batches = read_batches(source, PixelRule(32), (rows % len(source) for rows in row_batches(count, 10_000)))
    for number, batch in enumerate(batches):
        pixels = np.rot90(batch.pixels, number * 10_000 // len(source), axes=(1, 2))
        labels = [source.labels[row] for row in batch.rows]
        table = pa.table({"image": [*map(encoded, pixels)], "label": labels})
        pq.write_table(table, folder / f"{number:03}.parquet", row_group_size=1000)


def measured(*words):
    # A child's peak starts from its parent's, so a small Python stands between.
    watcher = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    watcher += (
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); print(used.ru_maxrss, used.ru_utime + used.ru_stime)"
    )
    start, command = (
        time.perf_counter(),
        [sys.executable, "-c", watcher, sys.executable, "-m", "sigmaview", *map(str, words)],
    )
    peak, processor = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, env=os.environ | {"SIGMAVIEW_QUIET": "1"}
    ).stdout.split()
    return {"seconds": time.perf_counter() - start, "processor_seconds": float(processor), "peak_mib": int(peak) / 1024}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    source, figures = open_images(parser.parse_args().images), {}
    with tempfile.TemporaryDirectory() as name:
        for count in COUNTS:
            images, model, scratch = Path(name) / str(count), Path(name) / f"model{count}", Path(name)
            write_shards(source, images, count)
            commands = {
                "fit": ["fit", images, "-o", model, *SMALL, *TRAINING],
                "embed": ["embed", model, images, "-o", scratch / "embeddings.parquet"],
                "score": ["score", model, images, "-o", scratch / "scores.csv"],
                "audit": ["audit", images, "-o", scratch / f"audit{count}", *SMALL, "--set=pretrained=false"],
            }
            for command, words in commands.items():
                figures.setdefault(command, {})[count] = measured(*words)
            figures["audit"][count]["page_mb"] = (scratch / f"audit{count}" / "report.html").stat().st_size / 1e6
    for each in figures.values():
        each["growth"] = {key: each[COUNTS[1]][key] / value for key, value in each[COUNTS[0]].items()}
    save("scaling", figures, "CIFAR-10, repeated")
