"""The content of every message: named strings of bytes."""

from flwr.app import Array, ArrayRecord, RecordDict

Parcel = dict[str, bytes]


def to_content(parcel: Parcel) -> RecordDict:
    # Flower sends arrays in chunks, so their size is not limited. An empty one would have no chunk.
    arrays = {name: Array("uint8", (len(data) + 1,), "bytes", b"\0" + data) for name, data in parcel.items()}
    return RecordDict({"parcel": ArrayRecord(arrays)})


def from_content(content: RecordDict) -> Parcel:
    return {name: array.data[1:] for name, array in content.array_records["parcel"].items()}
