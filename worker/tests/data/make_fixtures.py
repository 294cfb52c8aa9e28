"""Writes fixtures/ with NumPy, Pillow and safetensors, so that no expected value comes from us."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

FIXTURES = Path(__file__).parent / "fixtures"


def arrays() -> None:
    counting = np.arange(24).reshape(3, 2, 4)
    typed = {
        f"{name}_{order}{code}": np.asarray(counting, dtype=mark + code, order=order)
        for code in ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
        for name, mark, order in [("little", "<", "C"), ("big", ">", "F")]
    }
    np.savez_compressed(FIXTURES / "types.npz", y=[2, 0, 1], **typed)
    labels = {
        "column": np.array([[2], [0], [1]], np.float32),
        "one_hot": np.asfortranarray(np.eye(3, dtype=bool)[[2, 0, 1]]),
        "words": np.array(["zèbre", "ant", "bee"]),
        "bytes": np.array([b"c", b"a", b"b"]),
        "values": np.array([[0.5, 1], [2, 3], [4, 5]]),
    }
    np.savez(FIXTURES / "labels.npz", x=counting.astype(np.float32), **labels)
    images = np.arange(2 * 5 * 6 * 3, dtype=np.uint8).reshape(2, 5, 6, 3)
    splits = {"x_train": images, "y_train": np.array([0, 1])}
    splits |= {"x_test": images[1:].transpose(0, 3, 1, 2).copy(), "y_test": np.array([1])}
    np.savez(FIXTURES / "splits.npz", **splits)
    save_file(splits, FIXTURES / "splits.safetensors")
    ids = np.array([[2**40 + 1, 5], [6, 7]])
    np.savez(FIXTURES / "text.npz", attention_mask=np.tri(2, dtype=np.uint8), input_ids=ids)
    np.save(FIXTURES / "pickled.npy", np.array([{}, []], dtype=object))
    np.save(FIXTURES / "counting.npy", counting.astype(np.float32))
    header = io.BytesIO()
    np.lib.format.write_array(header, counting.astype(np.float32), version=(2, 0))
    with zipfile.ZipFile(FIXTURES / "version2.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())


def images() -> None:
    rows, columns = np.mgrid[:12, :16]
    colours = np.stack([40 + 12 * columns, 220 - 15 * rows, 30 + 5 * (rows + columns)], axis=-1)
    rgb = Image.fromarray(colours.astype(np.uint8))
    expected = {}

    def save(name: str, image: Image.Image, **options: object) -> None:
        image.save(FIXTURES / name, quality=98, subsampling=0, **options)
        with Image.open(FIXTURES / name) as saved:
            expected[name] = np.asarray(saved.convert("RGB"))

    for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]:
        save(f"mode_{mode}.png", rgb.convert(mode))
    for mode in ["RGB", "L", "CMYK"]:
        save(f"mode_{mode}.jpg", rgb.convert(mode))
    save("progressive.jpg", rgb, progressive=True)
    grey = np.asarray(rgb.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(FIXTURES / "sixteen_bits.png")
    expected["sixteen_bits.png"] = expected["mode_L.png"]

    turn = Image.Transpose
    stored_as = [turn.FLIP_LEFT_RIGHT, turn.ROTATE_180, turn.FLIP_TOP_BOTTOM, turn.TRANSPOSE]
    stored_as += [turn.ROTATE_90, turn.TRANSVERSE, turn.ROTATE_270]
    for code, method in enumerate(stored_as, start=2):
        exif = Image.Exif()
        exif.endian = "<>"[code % 2]
        exif[0x0112] = code
        save(f"orientation_{code}.jpg", rgb.transpose(method), exif=exif)
        expected[f"orientation_{code}.jpg"] = colours

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8))
    save("noise.png", noise)
    bilinear = Image.Resampling.BILINEAR
    expected["stretched"] = np.asarray(noise.resize((5, 20), bilinear))
    expected["cropped"] = np.asarray(noise.resize((12, 9), bilinear).crop((2, 0, 10, 8)))
    expected["greyed"] = np.asarray(noise.convert("L"))[..., None]
    pixels = {name: image[None].astype(np.uint8) for name, image in expected.items()}
    np.savez_compressed(FIXTURES / "pixels.npz", **pixels)


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    arrays()
    images()
