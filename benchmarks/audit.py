"""The audit beside cleanlab and cleanvision: `python benchmarks/audit.py DATA PART...`

It needs `pip install "cleanlab[datalab]" cleanvision`. DATA holds flowers, steel, eurosat, cifar10 and inspection.
Only `speed` needs an idle machine.
"""

import argparse
import contextlib
import csv
import io
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from measuring import save, seconds
from planted import EDITS, HARDER_EDITS, SPOILERS, read
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

import sigmaview
from sigmaview.data import open_images
from sigmaview.data.splits import components
from sigmaview.jobs.audit_folder import MEMO

SETS = {"flowers": "flowers", "eurosat": "eurosat#train", "cifar10": "cifar10/test", "steel": "steel"}
INSPECTION = "bottle", "cracks", "circuits", "solar", "juice"
ORIGINALS, EACH_EDIT, EACH_SPOILER, SEED = 3000, 100, 20, 1


class Auditor:
    """Audits parts of one set, or the set under other labels, and describes each image only once."""

    def __init__(self, location, scratch):
        self.location, self.scratch, self.ids = location, scratch, open_images(location).ids
        self.whole = sigmaview.audit(location, scratch / "whole")

    def __call__(self, rows, labels):
        out = Path(tempfile.mkdtemp(dir=self.scratch))
        shutil.copy(self.scratch / "whole" / MEMO, out)
        with (out / "given.csv").open("w", newline="") as file:
            lines = [(self.location, self.ids[row], label) for row, label in zip(rows, labels, strict=True)]
            csv.writer(file).writerows([("path", "inner_id", "label"), *lines])
        found = sigmaview.audit(out / "given.csv", out)
        shutil.rmtree(out)
        return found


def quietly(work):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return work()


def by_cleanlab(embeddings, labels, kind):
    from cleanlab import Datalab

    lab = Datalab({"label": labels}, label_name="label")
    quietly(lambda: lab.find_issues(features=embeddings, issue_types={kind: {}}))
    return lab.get_issues(kind)


def cleanlab_label_scores(embeddings, labels):
    """Its default for embeddings, and its scores of a cross-validated logistic regression at three strengths."""
    from cleanlab.rank import get_label_quality_scores

    scores, numbers = (
        {"datalab": by_cleanlab(embeddings, labels, "label")["label_score"]},
        np.unique(labels, return_inverse=True)[1],
    )
    for strength in (1, 10, 100):
        chances = cross_val_predict(
            LogisticRegression(alpha=1 / strength, max_iter=500), embeddings, numbers, method="predict_proba"
        )
        scores[f"logistic C={strength}"] = get_label_quality_scores(numbers, chances)
    return scores


def with_wrong_labels(labels, share, random):
    names, numbers = np.unique(labels, return_inverse=True)
    wrong = random.permutation(len(labels)) < share * len(labels)
    return names[np.where(wrong, (numbers + random.integers(1, len(names), len(labels))) % len(names), numbers)], wrong


def labels(data, name, scratch):
    audit = Auditor(str(data / SETS[name]), scratch)
    truth, rows = audit.whole.scores["label"].astype(str), range(len(audit.ids))
    figures = {"images": len(rows), "untouched": {name: len(rows) for name, rows in audit.whole.findings.items()}}
    for share, seeds in ((0.05, 3), (0.01, 1)):
        runs = []
        for seed in range(seeds):
            given, wrong = with_wrong_labels(truth, share, np.random.default_rng([SEED, seed]))
            found = audit(rows, given)
            named = found.findings["wrong label"]
            peers = cleanlab_label_scores(found.embeddings, given) if share == 0.05 else {}
            runs.append(
                {
                    "average_precision": average_precision_score(wrong, np.nan_to_num(found.scores["label_error"])),
                    "precision": wrong[named].mean(),
                    "recall": wrong[named].sum() / wrong.sum(),
                    "right_suggestions": (found.scores["suggested_label"] == truth)[wrong].mean(),
                    **{f"cleanlab {how}": average_precision_score(wrong, -score) for how, score in peers.items()},
                }
            )
        figures[f"{share:.0%} changed"] = {key: np.mean([run[key] for run in runs]) for key in runs[0]}
    return figures


def planted_folder(data, name, folder):
    """Return each file's kind of change and its original, and the labels."""
    images, given = read(data / SETS[name], ORIGINALS, SEED)
    random, count = np.random.default_rng(SEED), len(images)
    kinds, origins, order = [""] * count, list(range(count)), iter(random.permutation(count))
    for kind, change in (EDITS | HARDER_EDITS | SPOILERS).items():
        for _ in range(
            EACH_SPOILER if kind in SPOILERS else min(EACH_EDIT, count // 12) // (1 + (kind in HARDER_EDITS))
        ):
            origins.append(next(order))
            images.append(change(images[origins[-1]], random))
            kinds.append(kind)
    strangers = [image for other in SETS if other != name for image in read(data / SETS[other], 7, SEED)[0]]
    images += [image.resize(images[0].size) for image in strangers]
    kinds, origins = kinds + ["foreign"] * len(strangers), origins + [0] * len(strangers)
    folder.mkdir(exist_ok=True)
    for row, image in list(enumerate(images))[len(list(folder.iterdir())) :]:
        image.save(folder / f"{row:05}.png", compress_level=1)
    return np.array(kinds), np.array(origins), np.array(given)[origins]


def by_cleanvision(folder, rows):
    from cleanvision import Imagelab

    lab = quietly(lambda: Imagelab(filepaths=[str(folder / f"{row:05}.png") for row in rows]))
    quietly(lambda: lab.find_issues(n_jobs=1))
    return lab


def judge_sets(sets, kinds, origins):
    """Every link between different originals counts as false, though the sets have real copies of their own."""
    pairs = np.array([(rows[0], row) for rows in sets for row in rows], int).reshape(-1, 2)
    number = components(len(kinds), *pairs.T)
    found = number == number[origins]
    links, false = (
        len(set(zip(number, each, strict=True))) - number.max() - 1 for each in (range(len(kinds)), origins)
    )
    return {
        "recall": found[kinds != ""].mean(),
        "precision": 1 - false / max(links, 1),
        "missed": {kind: int((~found[kinds == kind]).sum()) for kind in dict.fromkeys(kinds) if kind},
    }


def copies(data, name, scratch):
    folder = scratch / "images"
    kinds, origins, given = planted_folder(data, name, folder)
    audit, figures = Auditor(str(folder), scratch), {"planted": Counter(kinds.tolist())}
    for title, edits in (("edits", EDITS), ("harder_edits", HARDER_EDITS)):
        rows = np.flatnonzero(np.isin(kinds, ["", *edits]))
        found, lab = audit(rows, given[rows]), by_cleanvision(folder, rows)
        seen = [
            rows.searchsorted([int(Path(file).stem) for file in files])
            for kind in ("exact", "near")
            for files in lab.info[f"{kind}_duplicates"]["sets"]
        ]
        near = by_cleanlab(found.embeddings, given[rows], "near_duplicate")["near_duplicate_sets"]
        near = [[row, *others] for row, others in enumerate(near)]
        contenders = {"sigmaview": found.duplicates, "cleanvision": seen, "cleanlab": near, "both peers": seen + near}
        figures[title] = {who: judge_sets(sets, kinds[rows], origins[rows]) for who, sets in contenders.items()}

    rows = np.flatnonzero(np.isin(kinds, ["", "foreign", *SPOILERS]))
    found, issues = audit(rows, given[rows]), by_cleanvision(folder, rows).issues.sort_index()
    spoilt = ("foreign", *SPOILERS)
    flagged = {
        "sigmaview": np.isin(np.arange(len(rows)), [row for kind in spoilt for row in found.findings[kind]]),
        "cleanvision": issues[[f"is_{kind}_issue" for kind in ("blurry", "dark", "light", "low_information")]].any(
            axis=1
        ),
        "cleanlab": by_cleanlab(found.embeddings, given[rows], "outlier")["is_outlier_issue"],
    }
    figures["flagged"] = {
        who: {kind or "untouched": np.asarray(mask)[kinds[rows] == kind].mean() for kind in ("", *spoilt)}
        for who, mask in flagged.items()
    }
    blurred = kinds[rows] == "blurred"
    figures["blurred_with_right_labels"] = {
        "called_wrong": int(blurred[found.findings["wrong label"]].sum()),
        "called_unclear": int(found.scores["unclear"][blurred].sum()),
        "called_wrong_by_cleanlab": int(
            by_cleanlab(found.embeddings, given[rows], "label")["is_label_issue"][blurred].sum()
        ),
    }
    return figures


def inspection(data, name, scratch):
    found = sigmaview.audit(data / "inspection" / name / "train", scratch)
    counts = {name: len(rows) for name, rows in found.findings.items() if rows}
    return {
        "images": len(found.scores["id"]),
        **counts,
        "sets": [found.scores["id"][rows].tolist() for rows in found.duplicates],
    }


def leaks(data, name, scratch):
    """The real CIFAR-10. Give --work to look at its page."""
    found = sigmaview.audit(data / "cifar10/test", scratch, against=data / "cifar10/train")
    entropy, doubted = (
        open_images(data / "cifar10/test").column("human_entropy"),
        np.argsort(-np.nan_to_num(found.scores["label_error"]))[:48],
    )
    return {
        "findings": {name: len(rows) for name, rows in found.findings.items()},
        "leaks_with_another_label": int((found.leaks["label"] != found.leaks["against_label"]).sum()),
        "unclear": int(found.scores["unclear"].sum()),
        "human_entropy": {
            "all": entropy.mean(),
            "48 most doubted": entropy[doubted].mean(),
            "unclear": entropy[found.scores["unclear"]].mean(),
        },
    }


def speed(data, name, scratch):
    """5,000 JPEG files in labelled folders, of which 50 are then replaced."""
    images, given = read(data / SETS[name], 5100, SEED)
    paths = [scratch / "images" / label / f"{row}.jpg" for row, label in enumerate(given)]
    for image, path in zip(images[:5000], paths, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, quality=90)
    folder, model = scratch / "images", scratch / "model"
    sigmaview.fit(paths[:20], model, detail=0, epochs=1)

    def command(*words):
        return lambda: subprocess.run(
            [sys.executable, "-m", "sigmaview", *map(str, words)], check=True, capture_output=True
        )

    ways = {
        "command_line": (
            command("embed", model, folder, "-o", scratch / "e.npz"),
            command("audit", folder, "-o", scratch / "a"),
        ),
        "python": (lambda: sigmaview.load(model).embed(folder), lambda: sigmaview.audit(folder, scratch / "b")),
    }
    figures = {}
    for turn, (way, (embed, audit)) in enumerate(ways.items()):
        taken = {"embed": seconds(embed), "audit": seconds(audit)}
        for image, path in zip(images[5000 + 50 * turn :][:50], paths[50 * turn :], strict=False):
            image.save(path, quality=90)
        taken["repeat"] = seconds(audit)
        figures[way] = taken | {
            "passes": taken["audit"] / taken["embed"],
            "repeat_share": taken["repeat"] / taken["audit"],
        }
    return figures


PARTS = {labels: SETS, copies: SETS, inspection: INSPECTION, leaks: ["cifar10"], speed: ["eurosat"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("parts", nargs="+", choices=[part.__name__ for part in PARTS])
    parser.add_argument("--work", type=Path, help="a folder that keeps the embeddings for the next run")
    arguments = parser.parse_args()
    for part, names in PARTS.items():
        if part.__name__ in arguments.parts:
            figures = {}
            for name in names:
                with tempfile.TemporaryDirectory() as scratch:
                    folder = Path(
                        scratch if part is speed else arguments.work or scratch, part.__name__, name
                    ).absolute()
                    folder.mkdir(parents=True, exist_ok=True)
                    figures[name] = part(arguments.data, name, folder)
                print(name, figures[name], flush=True)
            save(f"audit-{part.__name__}", figures, ", ".join(names))
