"""Choose some of a folder's files: a split, such as `train`, or those that match a glob."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch

_ALIASES = {"training": "train", "testing": "test", "valid": "val", "validation": "val", "eval": "val"}
SPLITS = "train", "val", "test"
_WORDS = "|".join([*_ALIASES, *SPLITS, "ground_truth"])
# A whole folder name (train, val2017, test_set), or else a word in a shard's name (test-00000-of-00001.parquet).
SPLIT_FOLDER = re.compile(rf"(?<![^/])({_WORDS})(?:\d*|[_ -]?(?:set|data|images))/", re.IGNORECASE)
_SPLIT_SHARD = re.compile(rf"(?<![a-z])({_WORDS})(?![a-z])(?=[^/]*\.(?:parquet|tar|tgz))", re.IGNORECASE)
_MASK_FOLDER = re.compile(rf"{SPLIT_FOLDER.pattern}(?:.*/)?(?:masks|annotations)/", re.IGNORECASE)


def split_name(word: str) -> str:
    return _ALIASES.get(word.lower(), word.lower())


def find_splits(names: Sequence[str]) -> tuple[dict[str, list[str]], set[str]]:
    """Return the files of each split, and the splits that lie beside another one."""
    files: dict[str, list[str]] = {}
    neighbours: dict[str, set[str]] = {}
    for name in names:
        if _MASK_FOLDER.search(name):
            files.setdefault("ground_truth", []).append(name)
        elif found := SPLIT_FOLDER.search(name) or _SPLIT_SHARD.search(name):
            files.setdefault(split := split_name(found[1]), []).append(name)
            neighbours.setdefault(name[: found.start()].rpartition("/")[0], set()).add(split)
    return files, {split for splits in neighbours.values() if len(splits) > 1 for split in splits}


def matches(parts: Sequence[str], pattern: Sequence[str], is_folder: bool) -> bool:
    """Tell whether a path matches a glob, lies in a folder that does, or is a folder that may hold a match."""
    if not pattern or not parts:
        return not pattern or is_folder
    if pattern[0] == "**":
        return matches(parts, pattern[1:], is_folder) or matches(parts[1:], pattern, is_folder)
    return fnmatch(parts[0], pattern[0]) and matches(parts[1:], pattern[1:], is_folder)
