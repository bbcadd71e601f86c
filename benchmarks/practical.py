"""The default recipe on a practitioner's jobs, beside frozen DINOv2 with neighbours.

    python benchmarks/practical.py DATA [flowers] [steel] [tiles] [tiles-ungrouped] [qualities]

DATA holds the folders flowers, steel and tiles, each with an index.csv of path, label, group and fold (0 to 4).
A job fits on four folds of the known classes, then scores the fifth and a withheld class, or the defects.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from inspection import judged, mean_of, rates
from measuring import save
from peer_scoring import NeighbourScorer
from sklearn.metrics import roc_auc_score

import sigmaview
from sigmaview import evaluate
from sigmaview.data import open_images, read_batches
from sigmaview.model.export import onnx_bytes


def read_index(folder):
    with (folder / "index.csv").open(newline="") as index:
        rows = list(csv.DictReader(index))
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return columns | {"path": np.array([str((folder / row["path"]).resolve()) for row in rows])}


def jobs(index):
    """Yield the masks of the references, the new normal images and the foreign ones."""
    labels = sorted(set(index["label"]))
    withheld = [index["label"] != "free"] * 5 if "free" in labels else [index["label"] == label for label in labels]
    for number, foreign in enumerate(withheld):
        new = index["fold"] == str(number % 5)
        yield ~foreign & ~new, ~foreign & new, foreign


def manifest(path, index, chosen, columns=("path", "group")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*(index[name][chosen] for name in columns), strict=True)])
    return path


def detection(data, name, scratch):
    folder, _, ungrouped = name.partition("-")
    index, peer, ours, baseline = read_index(data / folder), NeighbourScorer(), [], []
    embeddings = None if ungrouped else peer.embed(index["path"])
    for references, normal, foreign in jobs(index):
        new, columns = normal | foreign, ["path"] if ungrouped else ["path", "group"]
        model = sigmaview.fit(manifest(scratch / "references.csv", index, references, columns))
        ours.append(judged(model, index["path"][new].tolist(), foreign[new]))
        print(name, ours[-1], flush=True)
        if embeddings is not None:
            distances = peer.fit(embeddings[references]).distances(embeddings[new])
            auroc = {"knn": roc_auc_score(foreign[new], distances)}
            baseline.append({"auroc": auroc} | rates(distances > peer.threshold, foreign[new]))
    return {"ours": mean_of(ours), "baseline": baseline and mean_of(baseline), "jobs": ours}


def qualities(data, scratch):
    """Uncertainty, intruders among the references and export, on the flowers."""
    index, steel = read_index(data / "flowers"), read_index(data / "steel")["path"]
    known = np.isin(index["fold"], ["0", "1", "2"])
    train, test = (
        manifest(scratch / f"{n}.csv", index, rows, ["path", "label"]) for n, rows in enumerate([known, ~known])
    )
    model = sigmaview.fit(train)
    figures = {"uncertainty": evaluate.uncertainty(model, train, test)["measures"]}

    (scratch / "model.onnx").write_bytes(onnx_bytes(model.scorer))
    session, source = onnxruntime.InferenceSession(scratch / "model.onnx"), open_images(test)
    pixels, verdicts = (
        next(read_batches(source, model.scorer.record.rule, [np.arange(len(source))])).pixels,
        model.score(source)["foreign"],
    )
    for batch in (1, 7):
        p_values = [
            session.run(["p_value"], {"images": pixels[at : at + batch]})[0] for at in range(0, len(pixels), batch)
        ]
        figures[f"onnx_batch_{batch}"] = {
            "images": len(pixels),
            "verdicts_that_differ": int(((np.concatenate(p_values) <= 0.05) != verdicts).sum()),
        }

    one_kind = np.random.default_rng(0).permutation(steel[:180]).tolist()
    tainted = sigmaview.fit([*index["path"][known].tolist(), *one_kind[:10]])
    caught = [each.score(one_kind[10:110])["foreign"].mean() for each in (model, tainted)]
    figures["steel_caught"] = {"clean_references": caught[0], "with_10_among_the_references": caught[1]}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["flowers", "steel", "tiles", "tiles-ungrouped", "qualities"])
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            where = arguments.data, Path(scratch)
            figures = qualities(*where) if part == "qualities" else detection(where[0], part, where[1])
        save(f"practical-{part}", figures, "flowers" if part == "qualities" else part)
