"""The files that a job's images go to."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from denoised import Image

_FORMATS = {"png": "png", "jpg": "jpeg", "jpeg": "jpeg", "webp": "webp"}
_STDOUT = Path("-")


class Output:
    """Checks all that it can up front, since a mistake found later has cost device time."""

    def __init__(self, path: Path, output_format: str | None, count: int, json: bool) -> None:
        self._path = path
        self.format = _format_of(path, output_format)
        if path != _STDOUT:
            for file in {path, *self._files(min(count, 100))}:
                check_writable(file)
        elif count > 1 or json:
            raise ValueError("`-o -` has room for one image and nothing else; name a file")
        elif sys.stdout.isatty():
            raise ValueError("`-o -` would write an image to the terminal; pipe it or name a file")

    def write(self, images: Sequence[Image]) -> list[Path]:
        if self._path == _STDOUT:
            sys.stdout.buffer.write(images[0].data)
            sys.stdout.buffer.flush()
            return []
        files = self._files(len(images))
        for image, file in zip(images, files, strict=True):
            image.save(file)
        return files

    def _files(self, count: int) -> list[Path]:
        if count == 1 or not self._path.name:
            return [self._path]
        return [self._path.with_stem(f"{self._path.stem}-{index}") for index in range(count)]


def check_writable(file: Path) -> None:
    if file.is_dir():
        raise ValueError(f"cannot write {file}: it is a folder; name a file")
    if file.exists():
        if not os.access(file, os.W_OK):
            raise ValueError(f"cannot write {file}: it is read-only")
        return
    try:
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {file} in {file.parent}: {error.strerror}") from error


def _format_of(path: Path, asked: str | None) -> str | None:
    by_suffix = _FORMATS.get(path.suffix[1:].lower())
    if asked is None:
        if path.suffix and not by_suffix:
            raise ValueError(f"cannot make a {path.suffix} file; use .png, .jpg or .webp")
        return by_suffix
    if by_suffix and by_suffix != _FORMATS.get(asked.lower().strip(". ")):
        raise ValueError(f"{path} would hold a {asked} image; name it .{asked.lower()}")
    return asked
