"""Changes a program's archive, as damage or another tool would."""

import json
import struct
import zipfile

import torch


def flip_bit(path, part):
    """In the middle of `part`, which the file holds once."""
    data = bytearray(path.read_bytes())
    assert data.count(part) == 1
    data[data.index(part) + len(part) // 2] ^= 1
    path.write_bytes(data)


def stored_bytes(path, entry):
    """An entry as it lies in the file, perhaps compressed."""
    data = path.read_bytes()
    start = entry.header_offset + 30 + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
    return data[start : start + entry.compress_size]


def entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite_compressed(path):
    """With the fields of zip64 too."""
    old = entries(path)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in old.items():
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.write(data)


def rewrite_without_checksums(path):
    """With PyTorch's own writer, as `torch.serialization.set_crc32_options(False)` sets it up."""
    old = entries(path)
    writer = torch._C.PyTorchFileWriter(str(path), False)
    for name, data in old.items():
        if not name.endswith("serialization_id"):
            writer.write_record(name.split("/", 1)[1], data, len(data))
    writer.write_end_of_file()
    with zipfile.ZipFile(path) as archive:
        assert {entry.CRC for entry in archive.infolist()} == {0}


def record_of(package):
    (text,) = (data for name, data in entries(package).items() if name.endswith("/extra/stepserve.json"))
    return json.loads(text)


def add_record(package, record):
    with zipfile.ZipFile(package, "a") as archive:
        archive.writestr(f"{archive.namelist()[0].split('/')[0]}/extra/stepserve.json", json.dumps(record))
