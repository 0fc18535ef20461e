"""Editing saved files, under checksums that are valid again."""

import io
import json
import pickle
import pickletools
import struct
import zipfile

import numpy as np

NUMBERS = 0, 1, -1, 2, 255, 65_535, 2**31 - 1, 2**31, -(2**31), 2**62, 2**63, -(2**63), 10**30
FRACTIONS = 0.5, -0.5, 5e-324, 1e-300, 3e38, 1e308, -1e308, np.inf, -np.inf, np.nan
OTHER_TYPES = None, True, False, "", "text", [], [0], [[]], {}, {"a": 0}, 1, 1.5
WORDS = (
    ("ReplayBuffer", "PERBuffer", "EREBuffer", "RolloutBuffer", "Ring", "EpisodeBuffer"),
    ("next_step", "same_step", "disabled"),
    ("adaptive", "linear", "constant"),
    ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
)
DTYPES = "?", "u1", "<i2", "<i4", ">i4", "<i8", "<u8", "<f4", "<f8", ">f8", "S4"


def unpack(data):
    """The members of a saved file: its header as plain values, and its arrays."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {
            name: (json.load if name == "header.json" else np.load)(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }


def pack(members):
    """The inverse of `unpack`."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, value in members.items():
            with archive.open(name, "w") as member:
                if name == "header.json":
                    member.write(json.dumps(value).encode())
                else:
                    np.save(member, value)
    return file.getvalue()


def pickle_around(buffer):
    """A function that gives this buffer's pickle with another file inside."""
    whole = pickle.dumps(buffer, protocol=3)  # which has no frames whose lengths would change
    ((start, old),) = [
        (at, value) for _, value, at in pickletools.genops(whole) if isinstance(value, bytes)
    ]
    before, after = whole[: start + 1], whole[start + 5 + len(old) :]
    return lambda data: before + struct.pack("<I", len(data)) + data + after


def edit(members, random):
    """Change one thing, and say what."""
    arrays = [name for name in members if name != "header.json"]
    if not arrays or random.random() < 0.5:
        return _edit_header(members["header.json"], random)
    name, chance = random.choice(arrays), random.random()
    if chance < 0.02:
        del members[name]
        return f"{name} is missing"
    if chance < 0.04:
        other = random.choice(arrays)
        members[name], members[other] = members[other], members[name]
        return f"{name} and {other} are swapped"
    if chance < 0.2 or not members[name].size:
        array = members[name] = _reformed(members[name], random)
        return f"{name} is {array.dtype} {array.shape}"
    return name + _edit_elements(members[name], random)


def _places(node, path=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key, (*path, key)
        yield from _places(node[key], (*path, key))


def _edit_header(header, random):
    places = list(_places(header))
    weights = [0.5 ** max(3, len(path)) for *_, path in places]  # or the schema gets most edits
    ((node, key, path),) = random.choices(places, weights)
    chance = random.random()
    if chance < 0.08:
        del node[key]
        return f"{path} is missing"
    if chance < 0.2:
        alike = [place for place in places if type(place[0][place[1]]) is type(node[key])]
        other, its_key, its_path = random.choice(alike)
        node[key], other[its_key] = json.loads(json.dumps([other[its_key], node[key]]))
        return f"{path} and {its_path} are swapped"
    value = random.choice(OTHER_TYPES) if chance < 0.35 else _another(node[key], random)
    node[key] = json.loads(json.dumps(value))
    return f"{path} = {value!r:.80}"


def _another(value, random):
    """A wrong value of about the right type."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float | None):
        near = value or 0
        close = near + 1, near - 1, near + 3, near - 3, 2 * near, -near
        far = FRACTIONS if isinstance(value, float) else NUMBERS
        return random.choice(random.choice([close, close, far, far, NUMBERS + FRACTIONS]))
    if isinstance(value, str):
        return random.choice(next((words for words in WORDS if value in words), [value + "x"]))
    if isinstance(value, list):
        return random.choice([[], value[:-1], value[::-1], value + value[-1:], [*value, 1]])
    return random.choice([{}, value | {"unknown": 1}])


def _edit_elements(array, random):
    field = random.choice(array.dtype.names) if array.dtype.names else ...
    values = array[field]
    at, other = (tuple(map(random.randrange, values.shape)) for _ in range(2))
    chance, label = random.random(), "" if field is ... else f"[{field!r}]"
    if chance < 0.1:
        values[at], values[other] = values[other], values[at]
        return f"{label}: {at} and {other} are swapped"
    if chance < 0.15:
        values[...] = np.roll(values, 1)
        return f"{label} is rolled"
    value = _another(values[at].item(), random)
    if chance < 0.3:
        value = values[other].item()
    elif chance < 0.5 and values.dtype.kind in "iu":
        value = values[at].item() ^ 1 << random.randrange(random.choice([4, 8 * values.itemsize]))
    where = at if random.random() < 0.75 else ...
    if values.dtype.kind in "iu":
        value = np.uint64(int(np.nan_to_num(value)) % 2**64)
    with np.errstate(all="ignore"):
        values[where] = np.array(value).astype(values.dtype)
    return f"{label}[{where}] = {values[at]}"


def _reformed(array, random):
    """The array in another shape or dtype."""
    array, dtype = np.atleast_1d(array), random.choice(DTYPES)
    with np.errstate(all="ignore"):
        cast = np.zeros(array.shape, dtype) if array.dtype.names else array.astype(dtype)
    shorter = array[:-1], array[1:], array[:0], array[..., :-1]
    longer = np.concatenate([array, array[-1:]]), np.concatenate([array, array], -1)
    return random.choice([*shorter, *longer, array[None], array.ravel(), array.T, cast, cast])
