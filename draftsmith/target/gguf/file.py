"""The metadata and the tensors of a GGUF file, by llama.cpp's names.

The header is parsed here because the gguf package takes ten seconds over a large vocabulary, at every start.
"""

import math
import re
import struct
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from draftsmith.errors import UserError, first_line
from draftsmith.kernel.quantise import CHUNK_VALUES, GROUP, Grouped, Weight

MAGIC = b"GGUF"
VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
#: The types of metadata, by their numbers in the file. Those of a fixed size have their letters for `struct`.
NUMBER_TYPES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING_TYPE = 8
ARRAY_TYPE = 9
FLOAT_TENSORS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
#: The types of tensor that the CPU kernel runs as they are, with their bits.
GROUPED_TENSORS = {"Q8_0": 8, "Q4_0": 4}
SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)


def is_gguf(name: str | None) -> bool:
    """Whether a model's name is that of a GGUF file."""
    return str(name).lower().endswith(".gguf") and not Path(str(name)).is_dir()


def import_gguf() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise UserError("GGUF files need the gguf package. Install draftsmith[gguf].") from error
    return gguf


def split_paths(path: Path) -> list[Path]:
    """All the files of a model that llama.cpp has split, given any one of them. Any other file stands alone."""
    split = SPLIT_NAME.fullmatch(path.name)
    if split is None:
        return [path]
    stem, count = split.groups()
    return [path.with_name(f"{stem}-{number:05}-of-{count}{path.suffix}") for number in range(1, int(count) + 1)]


class StoredTensor(NamedTuple):
    """Where a tensor lies, and in which form."""

    path: Path
    start: int
    size: int
    #: The name of ggml's type, such as `Q4_0`.
    kind: str
    shape: tuple[int, ...]


class GgufFile:
    """Opening it reads the header, and refuses a file that is not whole."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: Of a split model, only the first file has all the metadata.
        self.first_path = split_paths(path)[0]
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for part in split_paths(path):
            try:
                self._read_header(part)
            except (OSError, ValueError, struct.error) as error:
                raise UserError(
                    f"Could not read {part} as a GGUF file: {first_line(error)}. Download or convert it again."
                ) from error

    def _read_header(self, path: Path) -> None:
        gguf = import_gguf()
        with path.open("rb") as handle:
            if handle.read(len(MAGIC)) != MAGIC:
                raise ValueError("it does not start as one does")
            header = _Header(handle, path.stat().st_size)
            version, tensor_count, key_count = header.numbers("IQQ")
            if version not in VERSIONS:
                raise ValueError(f"its version is {version}, and only 2 and 3 are read")
            metadata = {header.string(): header.value() for _ in range(key_count)}
            entries = [header.tensor_entry() for _ in range(tensor_count)]
            alignment = metadata.get("general.alignment") or DEFAULT_ALIGNMENT
            data_start = handle.tell() + -handle.tell() % alignment

        self.metadata = metadata | self.metadata
        for name, shape, type_number, offset in entries:
            kind = gguf.GGMLQuantizationType(type_number)
            block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            size = math.prod(shape) // block_values * block_bytes
            if data_start + offset + size > header.file_size:
                raise ValueError(f"it is cut off before the end of {name}")
            self.tensors[name] = StoredTensor(path, data_start + offset, size, kind.name, shape)

    def read(self, name: str) -> Weight:
        """Floats, Q8_0 and Q4_0 come as they are stored. The gguf package turns any other type into float32."""
        stored = self.tensors[name]
        # A private mapping, which takes memory only while the tensor lives.
        data = torch.from_numpy(np.memmap(stored.path, np.uint8, "c", stored.start, stored.size))
        if stored.kind in FLOAT_TENSORS:
            return data.view(FLOAT_TENSORS[stored.kind]).view(stored.shape)
        rows = data.view(math.prod(stored.shape[:-1]), -1)
        if stored.kind in GROUPED_TENSORS and len(stored.shape) == 2:
            return _unpack_groups(rows, GROUPED_TENSORS[stored.kind])
        return self._dequantise(rows, stored).view(stored.shape)

    def _dequantise(self, rows: torch.Tensor, stored: StoredTensor) -> torch.Tensor:
        gguf = import_gguf()
        kind = gguf.GGMLQuantizationType[stored.kind]
        values = torch.empty(len(rows), stored.shape[-1], dtype=torch.float32)
        height = max(1, CHUNK_VALUES // stored.shape[-1])
        try:
            for destination, chunk in zip(values.split(height), rows.split(height), strict=True):
                destination.copy_(torch.from_numpy(gguf.dequantize(chunk.numpy(), kind)))
        except NotImplementedError as error:
            raise UserError(
                f"The gguf package cannot read the {stored.kind} tensors of {self.path}. Use a file of another type."
            ) from error
        return values


def _unpack_groups(rows: torch.Tensor, bits: int) -> Grouped:
    """Each block is a scale in float16, and then the weights of its group."""
    blocks = rows.unflatten(1, (-1, 2 + GROUP * bits // 8))  # [outputs, groups, bytes]
    scales = blocks[..., :2].contiguous().view(torch.float16)[..., 0]
    weights = blocks[..., 2:]
    if bits == 8:
        return Grouped(weights.contiguous().view(torch.int8).flatten(1), scales, bits)
    # The low halves of the bytes hold the first 16 weights, and the high halves the rest, all plus 8.
    integers = torch.cat([weights & 15, weights >> 4], dim=2).view(torch.int8).sub_(8)
    return Grouped(integers.flatten(1), scales, bits)


class _Header:
    """Reads the values of a header in turn."""

    def __init__(self, handle: BinaryIO, file_size: int) -> None:
        self.handle = handle
        self.file_size = file_size

    def _take(self, size: int) -> bytes:
        content = self.handle.read(min(size, self.file_size))
        if len(content) < size:
            raise ValueError("it is cut off within its header")
        return content

    def numbers(self, letters: str) -> tuple[Any, ...]:
        layout = f"<{letters}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode()

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        if kind != ARRAY_TYPE:
            return self._values(kind, 1)[0]
        return self._values(*self.numbers("IQ"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING_TYPE:
            return [self.string() for _ in range(count)]
        if kind not in NUMBER_TYPES:
            raise ValueError(f"its metadata has the unknown type {kind}")
        return list(self.numbers(f"{count}{NUMBER_TYPES[kind]}"))

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A name, a shape in torch's order, which is the reverse of ggml's, a type and an offset."""
        name = self.string()
        (axes,) = self.numbers("I")
        *sizes, kind, offset = self.numbers(f"{axes}QIQ")
        return name, tuple(reversed(sizes)), kind, offset
