"""Datasets as trainers have them, and functions that make them from the files in the working directory."""

import io
import os
from pathlib import Path

import numpy as np
import torch

COUNT = 200


def values(number):
    return np.full((2, 3 + number % 3, 50), number, np.float32)


class Clips(torch.utils.data.Dataset):
    """It notes each read in the file `log`, and raises for the numbers that the file `broken` lists."""

    def __init__(self, count, folder=None):
        self.count = count
        self.folder = folder

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        if self.folder:
            with open(self.folder / "log", "a") as log:
                log.write(f"{number} {os.getpid()}\n")
            if (self.folder / "broken").exists() and str(number) in (self.folder / "broken").read_text().split():
                raise OSError("no such video")
        text = {"ids": torch.arange(2) + number, "pair": (torch.tensor(number), "a")}
        return {"name": f"set/t{number}", "video": torch.from_numpy(values(number)), "text": text, "fps": 24.0}


class OneOpenFile:
    """Its handle has a position, cannot be pickled, and fills the same buffer for every item."""

    def __init__(self, path="records"):
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115
        self.buffer = np.empty(64, np.int64)

    def __len__(self):
        return os.path.getsize(self.file.name) // self.buffer.nbytes

    def __getitem__(self, number):
        self.file.seek(number * self.buffer.nbytes)
        os.sched_yield()
        self.file.readinto(self.buffer)
        return {"video": self.buffer}


class InLmdb:
    def __init__(self):
        import lmdb

        self.environment = lmdb.open("lmdb", readonly=True)

    def __len__(self):
        return self.environment.stat()["entries"]

    def __getitem__(self, number):
        with self.environment.begin() as transaction:
            return {"video": np.load(io.BytesIO(transaction.get(b"%d" % number)))}


class InHdf5:
    def __init__(self):
        import h5py

        self.file = h5py.File("clips.h5")

    def __len__(self):
        return len(self.file)

    def __getitem__(self, number):
        return {"video": self.file[str(number)][()]}


def in_hugging_face():
    import datasets

    return datasets.load_from_disk("hub").with_format("torch")


def in_mosaic():
    import streaming

    return streaming.LocalDataset(str(Path("mds").resolve()))
