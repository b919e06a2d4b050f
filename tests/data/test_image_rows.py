"""Images in rows: however they are given, they are checked, and give the same tokens and pixels."""

import base64
import io
import os
import threading
import zlib
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from ftlaunch.data.images.files import open_image
from ftlaunch.data.images.processor import beginning
from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import images_of
from tests.data.helpers import assistant, model, prepare, refusal, user, write_jsonl
from tests.tiny_vision import picture


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


PNG, OTHER = encoded(picture(0)), encoded(picture(1, (90, 30)))
BASE64 = base64.b64encode(PNG).decode()
QUESTION, TEXT = "What is it?", {"type": "text", "text": "What is it?"}
PLAIN = {"prompt": QUESTION, "completion": "A cat"}


@pytest.fixture(scope="module")
def parts(vision):
    tokenizer, (_, vocabulary, shape) = AutoTokenizer.from_pretrained(vision("qwen2_5_vl")), model()
    rows = len(tokenizer)
    return tokenizer, replace(vocabulary, rows=rows, model_rows=rows), replace(shape, takes_images=True)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a b.png").write_bytes(PNG)
    (tmp_path / "in" / "other.png").write_bytes(OTHER)
    return lambda *rows: write_jsonl(tmp_path / "rows.jsonl", list(rows))


def chat(*content, **columns):
    return {"messages": [user(list(content)), assistant("A cat")], **columns}


def assert_is_the_plain_row(path, file, parts, **settings):
    (example,) = prepare(path, parts=parts, **settings).examples()
    assert list(images_of(example.input_ids)) == [PNG]
    assert [example] == prepare(file(PLAIN | {"image": "in/a b.png"}), parts=parts).examples()
    assert parts[0].decode(example.input_ids).count("<|image_pad|>") == 6


@pytest.mark.parametrize(
    "row",
    [
        PLAIN | {"images": ["in\\a b.png"]},
        PLAIN | {"Image Path": " in/a b.png"},
        PLAIN | {"image": f"data:image/png;base64,{BASE64}"},
        {
            "conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": "A cat"}],
            "image": "in/a b.png",
        },
        chat({"type": "image"}, TEXT, images=["in/a b.png"]),
        chat({"type": "image", "image": "in/a b.png"}, TEXT),
        chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}}, TEXT),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT),
        chat({"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": QUESTION}),
        chat({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": QUESTION}),
    ],
)
def test_every_way_to_give_an_image(file, parts, row):
    assert_is_the_plain_row(file(row), file, parts)


@pytest.mark.parametrize("is_list", [True, False])
@pytest.mark.parametrize("is_parquet", [True, False])
def test_images_embedded_by_datasets(file, parts, tmp_path, is_parquet, is_list):
    cell, feature = {"bytes": PNG, "path": "gone.png"}, datasets.Image()
    table = datasets.Dataset.from_list([PLAIN | {"image": [cell] if is_list else cell}])
    table, path = table.cast_column("image", datasets.List(feature) if is_list else feature), tmp_path / "set"
    table.to_parquet(path := path.with_suffix(".parquet")) if is_parquet else table.save_to_disk(path)
    assert_is_the_plain_row(path, file, parts)


def test_a_saved_set_never_loses_a_column_in_silence(tmp_path):
    cell = {"bytes": PNG, "path": "gone.png"}
    features = dict.fromkeys(PLAIN, datasets.Value("string")) | {"image": datasets.Image(), "scan": datasets.Pdf()}
    table = datasets.Dataset.from_list([PLAIN | {"image": cell, "scan": cell}]).data.table
    datasets.Dataset(table, datasets.DatasetInfo(features=datasets.Features(features))).save_to_disk(tmp_path / "set")
    assert "reads only text" in refusal(tmp_path / "set")
    assert '"scan", which is not trained on' in prepare(tmp_path / "set", images="none").message("data_media")


def test_a_url_is_fetched_only_if_allowed(file, parts, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        path = file(PLAIN | {"image": f"http://127.0.0.1:{server.server_port}/in/a%20b.png"})
        assert "data.image_urls=true" in refusal(path, parts=parts)
        assert not asked
        assert_is_the_plain_row(path, file, parts, image_urls=True)
        server.shutdown()


def claiming(width, height):
    """A small PNG file whose header gives this size."""
    header = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + PNG[24:29]
    return PNG[:12] + header + zlib.crc32(header).to_bytes(4) + PNG[33:]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "is missing"),
        (b"", "is damaged"),
        (b"<html>Not found</html>", "is damaged"),
        (PNG[:-900], "is damaged"),
        (encoded(picture(0, (200, 200)), "JPEG")[:-900], "is damaged"),
        (claiming(9500, 9500), "80 megapixels"),
        (claiming(60000, 60000), "80 megapixels"),
        (encoded(picture(0, (900, 2))), "processor refuses"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_named_or_skipped(file, parts, tmp_path, content, said):
    if content is not None:
        (tmp_path / "bad.png").write_bytes(content)
    path = file(PLAIN | {"image": "in/a b.png"}, PLAIN | {"image": "bad.png"})
    assert all(words in refusal(path, parts=parts) for words in (said, "line 2"))
    assert len(prepare(path, parts=parts, on_bad_rows="skip").examples()) == 1


def test_images_are_opened_as_people_see_them():
    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6
    assert open_image(encoded(upright.rotate(90, expand=True), exif=exif)).tobytes() == upright.tobytes()
    assert open_image(encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(encoded(Image.new("P", (4, 4)), transparency=0)).getpixel((0, 0)) == (255, 255, 255)
    red = open_image(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    assert red.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=2)
    for value, kind, expected in ((60000, np.uint16, 233), (500, np.uint16, 2), (0.2, np.float32, 51)):
        even = Image.fromarray(np.full((2, 2), value, kind))
        assert open_image(encoded(even, "TIFF")).getpixel((0, 0)) == (expected,) * 3
    with pytest.raises(BadRow, match="outside 0 to 1"):
        open_image(encoded(Image.fromarray(np.full((2, 2), 300, np.float32)), "TIFF"), remarks=set())
    deep = open_image(encoded(Image.fromarray(np.array([[0, 13107, 65535]], np.uint16))))
    assert np.asarray(deep)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("row", "settings", "said"),
    [
        (PLAIN | {"prompt": "<image> or <image>?", "image": "in/a b.png"}, {}, "2 for 1 image)"),
        (PLAIN | {"prompt": "<image>?", "images": ["in/a b.png", "in/other.png"]}, {}, "1 for 2 images"),
        (PLAIN | {"images": ["in/other.png"] * 3}, {"max_length": 40}, "would cut into an image"),
        (PLAIN | {"image": "in/a b.png"}, {"parts": ()}, "reads only text"),
        (PLAIN | {"image": "in/a b.png"}, {"task": "grpo"}, "task=grpo takes only text"),
    ],
)
def test_what_cannot_be_learned_is_refused(file, parts, row, settings, said):
    assert said in refusal(file(row), **{"parts": parts} | settings)


def test_a_long_question_is_cut_behind_its_image(file, parts):
    prepared = prepare(file(PLAIN | {"prompt": "word " * 99, "image": "in/a b.png"}), parts=parts, max_length=60)
    assert (prepared.summary.longest, prepared.texts()[0].count("<|image_pad|>")) == (60, 6)


def test_an_image_s_content_is_part_of_the_identity(file, parts, tmp_path):
    path, image = file(PLAIN | {"image": "in/a b.png"}), tmp_path / "in" / "a b.png"
    first = prepare(path, parts=parts).summary.fingerprint
    os.utime(image, (1, 1))
    assert prepare(path, parts=parts).summary.fingerprint == first
    image.write_bytes(encoded(picture(2)))
    assert prepare(path, parts=parts).summary.fingerprint != first


def test_an_earlier_turn_has_only_its_own_images(file, parts):
    turns = [user("<image>One?"), assistant("Yes"), user("<image>Two?"), assistant("No")]
    (example,) = prepare(file({"messages": turns, "images": ["in/a b.png", "in/other.png"]}), parts=parts).examples()
    first_answer = next(place for place, label in enumerate(example.labels) if label >= 0)
    counts = (2, first_answer, len(example.labels))
    assert [list(images_of(beginning(example.input_ids, count))) for count in counts] == [[], [PNG], [PNG, OTHER]]


def test_paths_start_at_the_image_folder_which_the_fix_names(parts, file, tmp_path):
    path = file(PLAIN | {"image": "other.png"})
    assert "data.image_dir=FOLDER" in refusal(path, parts=parts)
    (example,) = prepare(path, parts=parts, image_dir=str(tmp_path / "in")).examples()
    assert list(images_of(example.input_ids)) == [OTHER]


def test_an_image_tag_gives_the_tokens_of_a_placeholder(parts, file):
    tagged = prepare(file(PLAIN | {"prompt": f"See <img>in/other.png</img>\n{QUESTION}"}), parts=parts).examples()
    placed = prepare(file(PLAIN | {"prompt": f"See <image>\n{QUESTION}", "image": "in/other.png"}), parts=parts)
    assert tagged == placed.examples() and list(images_of(tagged[0].input_ids)) == [OTHER]


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"image_pixels": [100, 300]}, (30, 10)),
        ({"image_pixels": [10_800, 20_000]}, (180, 60)),
        ({"image_pixels": [100, 2_700]}, (90, 30)),
        ({"image_size": [56]}, (56, 56)),
        ({"image_size": [56, 28]}, (56, 28)),
    ],
)
def test_an_image_is_scaled_as_the_settings_say(file, parts, settings, size):
    (example,) = prepare(file(PLAIN | {"image": "in/other.png"}), parts=parts, **settings).examples()
    assert [open_image(data).size for data in images_of(example.input_ids)] == [size]
