"""A folder of classes as a dataset of square photos."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from common.processes import is_main
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from seafec.data.folders import ClassFolders, read_class_folders
from seafec.data.images import read_photo

CACHE_BYTES = 2**31


def find_photos(data: Path, out: Path) -> ClassFolders:
    if out.resolve().is_relative_to(data.resolve()):
        raise ValueError(f"--out {out} is inside {data}, where its figures would be read as photos. Choose another.")
    return read_class_folders(data)


class Photos(Dataset):
    """(3, size, size) uint8 photos and their labels. Reads every file once, so that none fails in training."""

    def __init__(self, folders: ClassFolders, size: int) -> None:
        self.folders, self.size = folders, size
        self.in_memory = len(self) * 3 * size * size <= CACHE_BYTES
        self.cache: dict[int, Tensor] = {}
        with ThreadPoolExecutor() as pool:
            checks = pool.map(self._check, range(len(self)))
            bar = tqdm(checks, "Reading photos", len(self), leave=False, disable=None if is_main() else True)
            problems = [problem for problem in bar if problem]
        if problems:
            raise ValueError("\n".join([f"Repair or remove {len(problems)} of the photos:", *problems]))

    def __len__(self) -> int:
        return len(self.folders.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.cache[index] if self.in_memory else self._read(index), self.folders.labels[index]

    def _read(self, index: int) -> Tensor:
        photo = Image.fromarray(read_photo(self.folders.paths[index]))
        square = photo.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(square)).permute(2, 0, 1).contiguous()

    def _check(self, index: int) -> str | None:
        try:
            photo = self._read(index)
        except ValueError as error:
            return str(error)
        if self.in_memory:
            self.cache[index] = photo
        return None
