"""Samples that are read when they are needed: .npy files, cached images and a user's Dataset."""

import hashlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from leaves import load_dataset
from PIL import Image, ImageOps

from dfl_dist.config import Config
from dfl_dist.config.settings import select
from dfl_dist.data import inputs
from dfl_dist.data.batches import InputScaler
from dfl_dist.data.images import stacking as images
from dfl_dist.data.inputs import Source, ahead, concatenate, subset
from dfl_dist.data.sources import in_memory as in_memory_module
from dfl_dist.data.sources import loading as sources
from dfl_dist.data.sources.npy_files import ArrayFile
from dfl_dist.errors import InputError

RNG = np.random.default_rng(0)
PIXELS, LABELS = RNG.integers(256, size=(30, 6, 8, 3), dtype=np.uint8), np.arange(30) % 3


@pytest.fixture(autouse=True)
def _small_pieces_and_own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "PIECE_BYTES", 1000)
    monkeypatch.setenv("DFL_DIST_CACHE", str(tmp_path / "cache"))


def saved(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


def split(x, y=LABELS):
    return {"x_train": x[:24], "y_train": y[:24], "x_test": x[24:], "y_test": y[24:]}


def assert_same(found, wanted):
    facts = "fingerprint", "mean", "std", "classes", "task", "input_shape"
    assert [getattr(found, name) for name in facts] == [getattr(wanted, name) for name in facts]
    for ours, theirs in ((found.train, wanted.train), (found.test, wanted.test)):
        assert ours.x[:].equal(theirs.x) and ours.y.equal(theirs.y)


def test_the_fingerprint_and_the_statistics_are_those_of_the_whole_arrays(tmp_path):
    found = load_dataset(Config(dataset=saved(tmp_path / "d", split(PIXELS)), in_memory=False))
    digest = hashlib.sha256()
    for array in split(PIXELS.transpose(0, 3, 1, 2)).values():
        digest.update(f"{array.dtype.name}{array.shape}".encode() + array.tobytes())
    assert isinstance(found.train.x, Source) and found.fingerprint == digest.hexdigest()
    assert found.mean == pytest.approx((PIXELS[:24] / 255).mean((0, 1, 2)), rel=1e-12)
    assert found.std == pytest.approx((PIXELS[:24] / 255).std((0, 1, 2)), rel=1e-12)


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    "arrays",
    [
        split(PIXELS[..., 0]),
        split((PIXELS / 255).astype(">f2")),
        split(RNG.normal(size=30), RNG.normal(size=30)),
        split(np.asfortranarray(RNG.normal(size=(30, 5))), np.array(list("abc"))[LABELS]),
        {"X_train": RNG.normal(size=(5, 30)), "train_labels": LABELS},
        {"x_train": PIXELS, "y_train": LABELS, "client_train": np.arange(30) // 10},
        {"x_train": PIXELS[:, 0, :, 0].astype(np.int32)},
    ],
)
def test_a_folder_of_arrays_is_read_as_the_npz_of_them(tmp_path, arrays, in_memory):
    keys = Config(model="cnn" if "y_test" in arrays else "transformer", in_memory=in_memory)
    folder = saved(tmp_path / "d", arrays)
    (folder / "about.csv").write_text("a,b\n1,2\n")
    np.savez("d.npz", **arrays)
    for _ in range(2):  # the second time, the fingerprint is remembered
        found = load_dataset(keys.replace(dataset=folder))
        assert_same(found, load_dataset(keys.replace(dataset="d.npz", in_memory=True)))
        assert isinstance(found.train.x, Source) != in_memory


def test_a_remembered_fingerprint_follows_the_files_and_the_keys(tmp_path, monkeypatch):
    folder = saved(tmp_path / "d", {"x_train": PIXELS, "y_train": LABELS})
    config = Config(dataset=folder, in_memory=False)
    first, status = load_dataset(config), os.stat(folder / "x_train.npy")
    with monkeypatch.context() as patch:
        patch.setattr(in_memory_module, "fingerprint_for", lambda *_: "hashed again")
        assert load_dataset(config).fingerprint == first.fingerprint
    assert load_dataset(config.replace(test_fraction=0.5)).fingerprint != first.fingerprint
    assert load_dataset(config.replace(normalize="none")).mean == (0, 0, 0)
    np.save(folder / "x_train", PIXELS // 2)
    os.utime(folder / "x_train.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(load_dataset(config), load_dataset(Config(), {"x_train": PIXELS // 2, "y_train": LABELS}))


def test_arrays_that_numpy_has_mapped_stay_in_their_files(tmp_path):
    folder = saved(tmp_path / "d", {"a": PIXELS, "b": LABELS / 2})
    a, b = (np.load(folder / f"{name}.npy", mmap_mode="r") for name in "ab")
    config = Config(model="bundle_cases:reader", in_memory=False)
    found = load_dataset(config, {"x_train": {"b": b, "a": a}, "y_train": LABELS})
    wanted = load_dataset(config, {"x_train": {"b": LABELS / 2, "a": PIXELS}, "y_train": LABELS})
    assert found.fingerprint == wanted.fingerprint and found.mean
    os.remove(folder / "b.npy")
    with pytest.raises(InputError, match=r"b\.npy can no longer be read"):
        found.train.x.take([0])
    part = load_dataset(
        Config(in_memory=False), split(a)
    )  # views, whose place in the file NumPy does not tell
    assert_same(part, load_dataset(Config(), split(PIXELS)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: os.truncate(file, 200), "x_train.npy cannot be read as a .npy file"),
        (lambda file: os.truncate(file, 0), "x_train.npy cannot be read as a .npy file"),
        (lambda file: file.write_bytes(file.read_bytes() * 2), "longer than its header says"),
        (lambda file: np.save(file, np.array([{}] * 24)), "x_train.npy cannot be read as a .npy file"),
        (
            lambda file: np.save(file, np.where(np.arange(24) == 20, np.nan, 0.0)),
            "NaN or infinity, in sample 20",
        ),
        (lambda file: os.remove(file.with_name("y_test.npy")), "it lacks y_test"),
    ],
)
def test_faulty_arrays_are_named(tmp_path, spoil, message):
    folder = saved(tmp_path / "d", split(RNG.normal(size=30)))
    spoil(folder / "x_train.npy")
    with pytest.raises(InputError, match=message):
        load_dataset(Config(dataset=folder, in_memory=False))


def test_any_rows_of_any_sources_are_those_of_the_array(tmp_path):
    np.save("x", PIXELS)
    file, rng = ArrayFile(np.load("x.npy", mmap_mode="r")), np.random.default_rng(1)
    for _ in range(50):
        some, others = (rng.integers(30, size=rng.integers(1, 40)) for _ in range(2))
        joined = concatenate([subset(file, some), PIXELS[:3], subset(file, np.sort(others))])
        wanted = np.concatenate([PIXELS[some], PIXELS[:3], PIXELS[np.sort(others)]])
        for index in (rng.integers(-len(wanted), len(wanted), size=9), slice(2, None), -1):
            assert np.array_equal(joined[index], wanted[index])


def test_the_next_samples_are_read_while_these_are_in_use():
    has_read = {row: threading.Event() for row in range(4)}
    source = Source(lambda rows: has_read[rows[0]].set() or rows, 4)
    for row, found in enumerate(ahead(source, [[0], [1], [2], [3]])):
        assert found == [row] and (row == 3 or has_read[row + 1].wait(60))
        assert row > 1 or not has_read[row + 2].is_set()


class Pictures(torch.utils.data.Dataset):
    def __init__(self, rows, noise=0):
        self.rows, self.noise, self.pixels = rows, noise, PIXELS.copy()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        noise = np.random.randint(2) if index >= self.noise > 0 else 0
        return Image.fromarray(self.pixels[self.rows[index]] ^ noise), LABELS[self.rows[index]]


def test_a_users_data_sets_on_demand():
    parts = [Pictures(range(10)), Pictures(range(10, 24))], Pictures(range(24, 30))
    found = load_dataset(Config(in_memory=False), parts)
    assert_same(found, load_dataset(Config(), parts))
    parts[0][1].pixels[12, 0, 0, 0] ^= 1
    with pytest.raises(InputError, match=r"train\[1\]\[2\] is not what it was"):
        found.train.x.take([3, 12])
    parts[1].pixels = None
    with pytest.raises(InputError, match=r"test\[4\] can no longer be read \(TypeError"):
        found.test.x.take([4])
    with pytest.raises(InputError, match="draws random numbers"):
        load_dataset(Config(in_memory=False), (Pictures(range(24), noise=5), None))


def write_images(root, pixels=PIXELS):
    for number, image in enumerate(pixels):
        file = root / ("train" if number < 24 else "test") / str(number // 8 % 3) / f"{number:02}.bmp"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file)
    return Config(dataset=root)


@pytest.fixture
def decoded(monkeypatch):
    files, read = [], images.read_picture
    monkeypatch.setattr(images, "read_picture", lambda file: files.append(file) or read(file))
    return files


def as_arrays(pixels):
    return load_dataset(Config(), split(pixels, np.arange(30) // 8 % 3))


def test_images_are_decoded_once_for_all_and_anew_when_they_change(tmp_path, decoded):
    config = write_images(tmp_path / "pictures").replace(in_memory=False)
    before = sorted((tmp_path / "pictures").rglob("*"))
    with ThreadPoolExecutor(3) as ranks:
        found = list(ranks.map(load_dataset, [config] * 3))
    assert len(decoded) == 30 and sorted((tmp_path / "pictures").rglob("*")) == before
    file, changed = tmp_path / "pictures/train/1/09.bmp", PIXELS.copy()
    status, changed[9] = file.stat(), 7
    Image.fromarray(changed[9]).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(load_dataset(config), as_arrays(changed))
    assert len(list((tmp_path / "cache").rglob("*.npy"))) == 1
    for earlier in found:  # a run that began before the change goes on with what it began with
        assert_same(earlier, as_arrays(PIXELS))


@pytest.mark.parametrize("suffix", ["npy", "json"])
@pytest.mark.parametrize(
    "spoil", [lambda old: old[:-9], lambda old: old[:-9] + b"123456789", lambda old: b"1"]
)
def test_a_damaged_cache_is_made_anew(tmp_path, suffix, spoil):
    config = write_images(tmp_path / "pictures")
    load_dataset(config)
    for file in (tmp_path / "cache").rglob(f"*.{suffix}"):
        file.write_bytes(spoil(file.read_bytes()))
    assert_same(load_dataset(config), as_arrays(PIXELS))


def test_the_cache_keeps_only_the_images_that_were_used_last(tmp_path, monkeypatch):
    def cached():
        return sorted((tmp_path / "cache").glob("images/*/*.npy"), key=os.path.getmtime)

    for name in "abc":
        write_images(tmp_path / name)
    for name in "aba":
        load_dataset(Config(dataset=tmp_path / name))
    first, second = cached()
    monkeypatch.setattr("dfl_dist.data.images.cache._MOST_BYTES", first.stat().st_size)
    load_dataset(Config(dataset=tmp_path / "c"))
    assert first.exists() and not second.exists() and len(cached()) == 2


def test_without_a_cache_images_are_held_in_memory(tmp_path, caplog, monkeypatch):
    (tmp_path / "cache").write_text("no folder")
    monkeypatch.setattr(images, "_KEPT_BYTES", 1000)  # so most are decoded twice
    assert_same(load_dataset(write_images(tmp_path / "pictures")), as_arrays(PIXELS))
    assert "Set DFL_DIST_CACHE" in caplog.text


def test_a_later_run_gets_the_warnings_too(tmp_path, caplog):
    config = write_images(tmp_path / "pictures", [*PIXELS[:29], PIXELS[29, :4]])
    for count in (1, 2):
        load_dataset(config)
        assert caplog.text.count("The images have 2 sizes") == count


@pytest.mark.parametrize(("side", "stored"), [(4, 4), (6, 6), (20, 6)])
def test_image_size_scales_as_pillow_does_and_stores_no_more_than_there_is(tmp_path, side, stored):
    smooth = 100 + PIXELS // 5  # Pillow clips what a cubic overshoots
    wanted = np.stack([ImageOps.fit(Image.fromarray(image[:, 1:7]), (side, side)) for image in smooth[:24]])
    folder = write_images(tmp_path / "pictures", smooth[:, :, 1:7])
    keys = {"image_size": side, "normalize": "none"}
    for data in (load_dataset(folder.replace(**keys)), load_dataset(Config(**keys), split(smooth))):
        x = InputScaler(data, "cpu", torch.float64)(data.train.x)
        assert x.shape[1:] == data.input_shape == (3, side, side)
        assert np.abs(255 * x.permute(0, 2, 3, 1).numpy() - wanted).max() < 1.2  # Pillow rounds twice
    assert load_dataset(folder.replace(**keys)).train.x.shape[2:] == (stored, stored)


def test_a_models_own_statistics_make_grey_images_coloured():
    settings = select(Config(), sources.DataSettings)
    settings = sources.DataSettings(
        **vars(settings) | {"pixel_statistics": ((0.1, 0.2, 0.3), (0.5, 1.0, 2.0))}
    )
    data = sources.load_dataset(settings, split(PIXELS[..., 0]))
    x = InputScaler(data, "cpu", torch.float64)(data.train.x)
    assert data.input_shape == (3, 6, 8) and np.allclose(x[:, 2], (PIXELS[:24, :, :, 0] / 255 - 0.3) / 2)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_data_sets_photographs_get_one_size_and_small_squares_stay(in_memory):
    config = Config(image_size=7, in_memory=in_memory)
    photos = [
        {"image": Image.new("L", (9 + n, 5 * n + 5), 255).convert(mode), "label": n % 2}
        for n, mode in enumerate(["RGB", "L", "CMYK"])
    ]
    x = load_dataset(config, (photos, photos)).train.x[:]
    assert x.shape == (3, 3, 7, 7) and x.min() == 255
    squares = [(Image.fromarray(image[:, :6]), label) for image, label in zip(PIXELS, LABELS, strict=True)]
    data = load_dataset(config, (squares, None))
    assert (data.train.x.shape[1:], data.input_shape) == ((3, 6, 6), (3, 7, 7))


def test_a_host_keeps_what_another_has_made_of_its_own_copy(tmp_path, monkeypatch):
    for host, copies in (("a", 1), ("b", 2), ("b", 2)):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        load_dataset(write_images(tmp_path / "pictures"))
        assert len(list((tmp_path / "cache").rglob("*.npy"))) == copies


def test_image_size_needs_images():
    with pytest.raises(InputError, match="image_size=8 needs images"):
        load_dataset(Config(image_size=8), split(RNG.normal(size=(30, 5))))
