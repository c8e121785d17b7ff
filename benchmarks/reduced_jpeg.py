"""Measures what `reduce_jpeg` saves, and how far it moves ResNet-50's outputs."""

import dataclasses
import io
import time

import numpy as np
from PIL import Image

import bigquant_spark as bq
from benchmarks import data
from benchmarks.report import print_table

_ENLARGED_IMAGE_COUNT = 100


def _enlarge_jpeg(file: bytes) -> bytes:
    image = Image.open(io.BytesIO(file)).convert("RGB")
    out = io.BytesIO()
    size = (4032, 3024) if image.width > image.height else (3024, 4032)
    image.resize(size, Image.Resampling.BILINEAR).save(out, "JPEG", quality=92)
    return out.getvalue()


def _measure_reduction(model: bq.FloatModel, files: list[bytes]) -> list[str]:
    assert isinstance(model.frontend, bq.ImagePreprocessing)
    times = []
    outputs = []
    for reduce_jpeg in False, True:
        settings = dataclasses.replace(model.frontend, reduce_jpeg=reduce_jpeg)
        start = time.process_time()
        pixels = np.array([settings.decode_image(file) for file in files])
        times.append(f"{(time.process_time() - start) / len(files) * 1e3:.1f}")
        outputs.append(model.predict(pixels))
    full, reduced = outputs
    error = np.linalg.norm(reduced - full) / np.linalg.norm(full)
    return [str(len(files)), *times, f"{error:.1%}", f"{np.mean(reduced.argmax(1) == full.argmax(1)):.1%}"]


def main() -> None:
    model = bq.import_model("microsoft/resnet-50")
    images = data.load_images(slice(None)).rows
    image_sets = {
        "At least 512 pixels a side": [
            file for file in images if min(Image.open(io.BytesIO(file)).size) >= 512
        ],
        "Enlarged to 12 megapixels": list(map(_enlarge_jpeg, images[:_ENLARGED_IMAGE_COUNT])),
    }
    header = ["Images", "Rows", "Full, ms", "Reduced, ms", "Logits' L2 error", "Same top-1"]
    print_table(
        "reduce_jpeg",
        header,
        [[name, *_measure_reduction(model, files)] for name, files in image_sets.items()],
    )


if __name__ == "__main__":
    main()
