"""A dataset: class names, and splits that are read on first access."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from fyolo.data.audit import audit_entries, audit_label_files, audit_splits, find_unlisted_files
from fyolo.data.inventory import list_search_roots, match_label_files
from fyolo.data.matching import Match
from fyolo.data.sample import MAX_CLASSES, Labels, Problem, Sample, Split, make_sample
from fyolo.data.split_names import SPLIT_WORDS, infer_split_name
from fyolo.errors import DataError, OutputError

Reader = Callable[[], Iterable[Labels | Problem]]


@dataclass(frozen=True, eq=False)
class Dataset:
    path: Path
    format: str
    names: tuple[str, ...]
    readers: Mapping[str, Reader] = field(repr=False)
    problems: Sequence[Problem] = ()  # those that belong to no single split
    category_ids: Mapping[str, Sequence[int | str | None]] = field(default_factory=dict, repr=False)  # by split
    shared_files: Collection[Path] = field(default=(), repr=False)  # label files that describe many images
    # Whether an image that is saved in a directory becomes part of a split.
    is_image_directory: Callable[[Path], bool] = field(default=lambda _: False, repr=False)
    _matches: dict[tuple[Path, ...], dict[Path, Match]] = field(default_factory=dict, init=False, repr=False)
    _splits: dict[str, Split] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.names:
            hint = f"The first problem: {self.problems[0].message}" if self.problems else "Label some objects first."
            raise DataError(f"{self.path}: no image has a box. {hint}")
        if len(self.names) > MAX_CLASSES:
            raise DataError(f"{self.path}: the class count exceeds the limit of {MAX_CLASSES:,} classes. Merge some.")
        if "" in self.names:
            raise DataError(f"{self.path}: class {self.names.index('')} has no name. Add one.")

    @property
    def split_names(self) -> tuple[str, ...]:
        return tuple(self._reader_keys)

    def split(self, name: str | None = None) -> list[Sample]:
        """Return the samples of the split `name` (default: `val`, or the only one). Raise if it has no boxes."""
        split = self.read_split(name)
        if not any(len(sample.xyxy) for sample in split.samples):
            raise self.make_no_boxes_error(split)
        if problem := next((problem for problem in split.problems if problem.kind == "no targets"), None):
            raise DataError(problem.message)
        return split.samples

    def read_split(self, name: str | None = None) -> Split:
        """Return the split `name` with its problems, even if it has no boxes."""
        name = self._resolve_split_name(name)
        if name not in self._splits:
            self._splits[name] = self._load_split(name)
        return self._splits[name]

    def list_problems(self, *split_names: str | None) -> list[Problem]:
        """Return the problems of the dataset, of the splits `split_names`, and between those splits."""
        splits = [self.read_split(name) for name in dict.fromkeys(map(self._resolve_split_name, split_names))]
        problems = [*self.problems, *(problem for split in splits for problem in split.problems)]
        for name, count in Counter(self.names).items():
            if count > 1:
                message = f"{self.path}: {count} classes are named '{name}'. Rename or merge them."
                problems.append(Problem("duplicate", message))
        problems += audit_splits(splits, self.names)
        if len(splits) == len(self.readers):
            matches = {file: match for matches in self._matches.values() for file, match in matches.items()}
            problems += find_unlisted_files(splits, matches)
        return list(dict.fromkeys(problems))

    def list_warnings(self, *split_names: str | None) -> list[str]:
        """Return the lines that a command prints before it uses `split_names`: one for each kind of problem."""
        messages = defaultdict(list)
        for problem in self.list_problems(*split_names):
            messages[problem.kind].append(problem.message)
        return [
            f"Warning ({kind}): {first}" + f" `fyolo check` lists {len(others):,} more." * bool(others)
            for kind, (first, *others) in messages.items()
        ]

    def check_output_directory(self, output_directory: Path) -> None:
        """Raise `OutputError` if images saved in `output_directory` would be among the dataset's images."""
        directory = output_directory.resolve()
        image_directories = {sample.path.parent for split in self._splits.values() for sample in split.samples}
        if self.is_image_directory(directory) or directory in map(Path.resolve, image_directories):
            raise OutputError(
                f"{output_directory}: is an image directory of the dataset, so the output would become part of it. "
                "Pass a different --out."
            )

    def make_no_boxes_error(self, split: Split) -> DataError:
        """Return the error for a `split` that has no boxes to train on or to evaluate."""
        message = f"{self.path}: split '{split.name}' has {len(split.samples)} readable images and no box."
        if split.problems:
            return DataError(f"{message} The first problem: {split.problems[0].message}")
        return DataError(f"{message} Check that the labels exist and have the same stems as their images.")

    def _load_split(self, name: str) -> Split:
        key = self._reader_keys[name]
        split = Split(name, [], [], self.category_ids.get(key, range(len(self.names))))
        entries = []
        for entry in self.readers[key]():
            if isinstance(entry, Problem):
                split.problems.append(entry)
            else:
                entries.append(entry)
        self._audit_label_files(split, entries)
        trusts_declared_size = not any(entry.exceeds_declared_size for entry in entries)
        for entry in audit_entries(entries, self.shared_files, split.problems):
            if sample := make_sample(entry, split.problems, trusts_declared_size):
                split.samples.append(sample)
                if entry.source not in self.shared_files:
                    split.images_by_source[entry.source] = entry.image
        box_count = sum(len(sample.xyxy) for sample in split.samples)
        if box_count and all((sample.crowd | sample.difficult).all() for sample in split.samples):
            flag = "iscrowd" if any(sample.crowd.any() for sample in split.samples) else "difficult"
            message = f"{self.path}: all {box_count:,} boxes of split '{name}' are {flag}, so none is a target."
            split.problems.append(Problem("no targets", f"{message} Set {flag} to 0 for ordinary objects."))
        return split

    def _audit_label_files(self, split: Split, entries: Sequence[Labels]) -> None:
        directories = {entry.image.parent for entry in entries} | ({self.path} if self.path.is_dir() else set())
        roots = list_search_roots(directories, self.path if self.path.is_dir() else self.path.parent)
        if roots not in self._matches:
            self._matches[roots] = match_label_files(roots)
        other_splits = {*self.readers} - {self._reader_keys[split.name]}
        is_other_split = cache(lambda directory: infer_split_name(*directory.parts[-2:]) in other_splits)
        split.accounted_files.update(self.shared_files)
        audit_label_files(split, entries, self._matches[roots], is_other_split)

    @property
    def _reader_keys(self) -> dict[str, str]:
        """The key in `readers` for each split. `trainval` is `train` if there is no separate `train` or `val`."""
        has_subsplits = self.readers.keys() & {"train", "val"}
        keys = {"train" if key == "trainval" and not has_subsplits else key: key for key in self.readers}
        standard_names = [name for name in dict.fromkeys(SPLIT_WORDS.values()) if name in keys]
        return {name: keys[name] for name in (*standard_names, *keys)}

    def _resolve_split_name(self, requested_name: str | None) -> str:
        if requested_name is None and len(self.readers) == 1:
            return self.split_names[0]
        canonical_name = SPLIT_WORDS.get(requested_name.lower(), requested_name) if requested_name else "val"
        for name, key in self._reader_keys.items():
            if canonical_name in (name, key):
                return name
        raise DataError(
            f"{self.path}: no split '{canonical_name}'. Choose one of {', '.join(self.split_names)} with --split."
        )
