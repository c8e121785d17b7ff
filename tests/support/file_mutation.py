"""Mutates `.bq` files and recomputes their checksums, so that only the later validation can reject them."""

import hashlib
import json

import numpy as np
import safetensors.numpy

_EDGE_VALUES = (
    *(
        0,
        1,
        -1,
        2,
        3,
        7,
        64,
        255,
        256,
        4096,
        65_537,
        2**31 - 1,
        2**31,
        2**32 + 1,
        2**61,
        2**63,
        -(2**63),
        10**30,
    ),
    *(0.5, 1.0, 2.0, -0.0, 1e-320, 1e300, float("nan"), True, False, None, "", "x", "NCHW", "int64", "uint8"),
    *([], {}, [-1], [1, 1], [[1, 2], [3, 4]]),
)


def rewrite_file(path, mutate):
    """Applies `mutate(header, tensors)` and recomputes the checksum, as docs/file-format.md describes."""
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["bigquant"])
    tensors = safetensors.numpy.load(path.read_bytes())
    mutate(header, tensors)
    digest = hashlib.sha256(json.dumps(header["model"], separators=(",", ":")).encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape], separators=(",", ":")).encode())
        digest.update(array.tobytes())
    metadata = {"bigquant": json.dumps(header | {"checksum": digest.hexdigest()})}
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def _iterate_slots(value):
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(part, dict | list) and key not in ("report", "limits"):
            yield from _iterate_slots(part)


def mutate_document(document, random):
    """Changes one value: mostly a number, as most other changes are rejected early."""
    slots = list(_iterate_slots(document))
    numbers = [(container, key) for container, key in slots if isinstance(container[key], int | float)]
    container, key = random.choice(numbers if numbers and random.random() < 0.6 else slots)
    old = container[key]
    strategy = random.randrange(8)
    if key == "tokenizer_json" and str(old).startswith('{"'):
        mutate_document(tokenizer := json.loads(old), random)
        container[key] = json.dumps(tokenizer)
    elif strategy == 0:
        del container[key]
    elif strategy == 1:
        container[key] = json.loads(
            json.dumps(random.choice([h[k] for h, k in slots if type(h[k]) is type(old)]))
        )
    elif strategy < 4 and isinstance(old, int):
        container[key] = random.choice((old + 1, old - 1, old * 2, -old, float(old)))
    else:
        container[key] = json.loads(json.dumps(random.choice(_EDGE_VALUES)))


def mutate_tensor(tensors, random):
    name = random.choice(sorted(tensors))
    array = np.atleast_1d(tensors[name]).copy()
    strategy = random.randrange(6)
    if strategy == 0:
        array = array.view(np.uint8).astype(random.choice(("f2", "f4", "f8", "i1", "i4", "i8", "u8", "?")))
    elif strategy == 1:
        array = random.choice((array.ravel(), array[None], array.T, array[:0], array[:1]))
    elif strategy == 2:
        axis = random.randrange(array.ndim)
        length = max(array.shape[axis] + random.choice((-1, 1)), 0)
        array = array.take(range(length if array.size else 0), axis, mode="wrap")
    elif array.size:
        array.reshape(-1).view(np.uint8)[random.randrange(array.nbytes)] = random.choice((0, 127, 128, 255))
    tensors[name] = np.ascontiguousarray(array)


def mutate_file(path, random):
    def mutate_contents(header, tensors):
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            if tensors and random.random() < 0.2:
                mutate_tensor(tensors, random)
            else:
                mutate_document(header["model"], random)

    rewrite_file(path, mutate_contents)
