"""A zero-copy view of a Pillow image, through Arrow's C data interface.

Each alternative costs more than 3%. Copying the pixels adds 7 to 13% to decoding and resizing a JPEG file. Importing
nanoarrow adds 14 ms and 2.6 MB to a start-up of 260 to 430 ms and 42 to 61 MB, and pyarrow four times that time.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
from PIL import Image


class _ArrowArray(ctypes.Structure):
    """The leading fields of `struct ArrowArray`, whose layout Arrow's specification freezes."""


_ArrowArray._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_pixels(image: Image.Image) -> np.ndarray | None:
    """uint32 [height, width] in RGBX order; None unless `image` is RGB, in one block without row padding."""
    if image.mode != "RGB" or Image.core.get_alignment() > 4:
        return None
    try:
        _, capsule = image.__arrow_c_array__()
    except ValueError:  # a large image has several blocks
        return None
    values = _get_capsule_pointer(capsule, b"arrow_array").contents.children[0].contents
    interface = {"version": 3, "data": (values.buffers[1], True), "shape": (values.length,), "typestr": "u1"}
    # The capsule keeps the pixels alive.
    owner = SimpleNamespace(__array_interface__=interface, capsule=capsule)
    return np.asarray(owner).view(np.uint32).reshape(image.height, image.width)
