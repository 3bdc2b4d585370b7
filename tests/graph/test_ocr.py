"""The text ops on PP-OCRv4's real models."""

import base64
import json
import shutil
import subprocess

import msgpack
import numpy as np
import onnx
import pytest
import shapely
import yaml
from PIL import Image

from support import BINARY, ROOT, downloads, models
from support.clients import Brpc, HttpProto, Refused
from support.configs import node, own_node, workflow
from support.images import page, predict, saved, write
from support.messages import arrays, request
from support.server import Server, run

KINDS = ["plain", "small", "rotated", "skewed", "upside_down", "photo"]
RAPIDOCR = {"min_side": 736, "max_side": 2000, "mean": 0.5, "std": 0.5, "unclip_ratio": 1.6}


def example(name, folder=None):
    return [ROOT / "bin/example", name, folder or downloads.ocr_models(), "--port=0"]


@pytest.fixture(scope="module")
def ocr():
    with Server(command=example("ocr")) as server:
        yield server
        assert "panicked" not in server.log


def model_file(part):
    return next(downloads.ocr_models().glob(f"*{part}*"))


def chain(detection=None, recognition=None, direction=False, answering=("rec",)):
    nodes = [node("in", "Reader"), own_node("det", "TextDetectionOp", "in", **detection or {})]
    nodes += [own_node("cls", "TextDirectionOp", "det")] * direction
    nodes += [own_node("rec", "TextRecognitionOp", "cls" if direction else "det", **recognition or {})]
    parts = {part: onnx.load(model_file(part)) for part in ["det", "rec", *["cls"] * direction]}
    return {"models": parts, "workflows": workflow("w", *nodes, node("out", "Response", *answering))}


def squeezed(lines):
    """This recogniser was trained on Chinese, and drops spaces."""
    return [line.replace(" ", "") for line in lines]


def overlap(a, b):
    a, b = shapely.Polygon(a), shapely.Polygon(b)
    return a.intersection(b).area / a.union(b).area


def compare(server, reference, pages):
    """The overlap of each of RapidOCR's boxes with ours, and the share of lines that read the same."""
    overlaps, same = [], 0
    for seed in range(pages):
        image, lines = page(seed, KINDS[seed % len(KINDS)] if seed else "blank")
        file = saved(image, "JPEG", quality=90) if seed % 4 else saved(image)
        ours, theirs = predict(server, file), reference(file)[0] or []
        assert len(ours["boxes"]) == len(theirs) >= len(lines) - 2, seed
        for index, (box, text, score) in enumerate(theirs):
            assert np.abs(np.subtract(box, ours["boxes"][index])).max() <= 2
            overlaps.append(overlap(box, ours["boxes"][index]))
            same += ours["texts"][index] == text and ours["scores"][index] == pytest.approx(score, abs=0.1)
    print(f"{len(overlaps)} lines, {same} the same, {overlaps.count(1)} in the same box; IoU {sorted(overlaps)[:5]}")
    return np.array(overlaps), same / len(overlaps)


@pytest.mark.full
def test_pages_read_as_in_rapidocr(serve):
    overlaps, same = compare(serve(**chain(RAPIDOCR, direction=True)), downloads.rapidocr(), 61)
    assert np.mean(overlaps >= 0.9) >= 0.98 and same >= 0.98


@pytest.mark.parametrize("pages", [2, pytest.param(21, marks=pytest.mark.full)])
def test_every_box_agrees_without_rapidocrs_rounding_error(serve, pages):
    """It truncates OpenCV's corners, so a 241.99998 moves a whole box by a pixel."""
    reference = downloads.rapidocr()
    boxes = reference.text_det.postprocess_op
    boxes.get_mini_boxes = lambda points, stock=boxes.get_mini_boxes: (stock(points)[0].round(3), stock(points)[1])
    overlaps, same = compare(serve(**chain(RAPIDOCR, direction=True)), reference, pages)
    assert overlaps.min() >= 0.9 and same >= 0.98


def test_lines_are_read_in_order_whichever_way_up_they_are(ocr):
    for kind in "skewed", "rotated":
        image, lines = page(40, kind)
        assert squeezed(predict(ocr, saved(image))["texts"]) == squeezed(lines)
    table, cells = Image.new("RGB", (800, 400), "white"), [f"Row{number}" for number in range(21, 33)]
    for index, cell in enumerate(cells):
        write(table, cell, (150 + index % 3 * 250, 110 + index // 3 * 55), angle=index % 2 * 180)
    assert squeezed(predict(ocr, saved(table.rotate(8, Image.Resampling.BICUBIC, fillcolor="white")))["texts"]) == cells
    assert squeezed(predict(ocr, saved(table.crop((0, 80, 300, 140)).rotate(-90, expand=True)))["texts"]) == cells[:1]


def test_boxes_are_in_the_upright_original_and_come_raw_on_request(start):
    server, image, exif = start(command=example("detect")), Image.new("RGB", (3000, 2000), "white"), Image.Exif()
    write(image, "Harbour 42", (2200, 500), 120)
    exif[0x0112] = 6
    file = saved(image.rotate(90, expand=True), "JPEG", exif=exif)
    answer = predict(server, file)
    assert list(answer) == ["boxes", "box_scores"] and answer["box_scores"][0] > 0.7
    assert overlap(answer["boxes"][0], shapely.box(1860, 430, 2540, 570).exterior.coords) > 0.75
    with HttpProto(server.port) as client:
        body = client.post(
            msgpack.packb({"image": file}), {"Content-Type": "application/msgpack"}, "predict", "detect?arrays=raw"
        )
    raw = msgpack.unpackb(body)["boxes"]
    assert raw == {"type": "int16", "shape": [1, 4, 2], "data": np.array(answer["boxes"], np.int16).tobytes()}
    assert "curl --data-binary @photo.jpg" in server.log


def test_images_without_text_and_of_odd_sizes_give_empty_results(ocr):
    for size in (640, 480), (1, 1), (3, 4000), (5000, 2):
        assert predict(ocr, saved(Image.new("L", size, 200))) == {"boxes": [], "texts": [], "scores": []}
    with pytest.raises(Refused, match="the image is 40000x1, but boxes reach only to 32767"):
        predict(ocr, saved(Image.new("L", (40000, 1))))


def test_a_tall_screenshot_keeps_its_text(ocr):
    image, lines = Image.new("RGB", (1080, 8000), "white"), [f"Invoice number {4821 + row}" for row in range(8)]
    for row, line in enumerate(lines):
        write(image, line, (400, 300 + row * 1000), 28)
    assert squeezed(predict(ocr, saved(image))["texts"]) == squeezed(lines)


def test_parameters_that_a_fixed_size_overrules_are_logged(serve):
    options = chain({"max_side": 320}, {"min_width": 640, "max_width": 1000})
    for part, sides in ("det", (640, 640)), ("rec", (48, 320)):
        for dim, side in zip(options["models"][part].graph.input[0].type.tensor_type.shape.dim[2:], sides, strict=True):
            dim.dim_value = side
    log = serve(**options).log
    assert all(f'parameter "{key}" is overruled' in log for key in ("max_side", "min_width", "max_width"))


def test_the_example_matches_whole_words_and_runs_where_it_is_called(start, tmp_path):
    for folder in "models", "det":
        (tmp_path / folder).mkdir()
    for part, name in {"det": "Detector", "rec": "v4_rec", "cls": "direction_cls"}.items():
        (tmp_path / f"models/{name}.onnx").symlink_to(model_file(part))
    (tmp_path / "more.conf").write_text("--max_image_bytes=123456789\n")
    (tmp_path / "resource.prototxt").write_text("another project's")
    server = start(command=[*example("ocr", "models"), "--flagfile=more.conf"])
    assert server.status()["images"]["capacity_bytes"] == 123456789 and server.model("cls")


def test_lines_of_several_pages_share_batches_and_keep_their_answers(serve):
    options = chain(recognition={"group_size": 1, "width_step": 320})
    server = serve(**options, engine="runtime_thread_num: 1 batch_infer_size: 8 queue_delay_us: 20000")
    files = [base64.b64encode(saved(page(seed, size=(480, 110))[0])) for seed in range(8)]
    messages = [request(image=np.array([file], object)) for file in [*files, files[0][:1000]]]
    with Brpc(server.port) as client:
        alone = [arrays(client.call(message)) for message in messages[:-1]]
        before = server.model("rec")["metrics"]["batch_size"]["count"]
        *together, refused = client.call_all(messages)
    assert "damaged" in refused.text and server.model("rec")["metrics"]["batch_size"]["count"] - before < before
    for one, other in zip(alone, map(arrays, together), strict=True):
        assert len(one["texts"]) and one["texts"].tolist() == other["texts"].tolist()
        np.testing.assert_array_equal(one["boxes"], other["boxes"])
        np.testing.assert_allclose(one["scores"], other["scores"], atol=1e-4)


def test_too_many_boxes_fail_and_doubtful_lines_are_left_out(serve):
    server = serve(**chain({"max_boxes": 3}, {"min_score": 1}))
    assert predict(server, saved(page(1, size=(480, 110))[0]))["texts"] == []
    with pytest.raises(Refused, match="more than 3 pieces of text; send it in parts, or raise `max_boxes`"):
        predict(server, saved(page(1)[0]))


@pytest.mark.parametrize("name", ["ppocr_keys_v1.txt", "inference.yml"])
def test_paddle_folders_serve_with_the_dictionary_that_is_in_them(start, tmp_path, name):
    folder, (image, lines) = downloads.ocr_detector()[0].parent, page(3, size=(480, 200))
    shutil.copytree(folder / "ch_PP-OCRv4_rec_infer", tmp_path / "rec")
    flags = "--model", downloads.ocr_detector()[0], "rec", "--op", "TextDetectionOp", "TextRecognitionOp"
    assert "rec comes with no dictionary; put its file" in run("check", *flags, cwd=tmp_path).stdout

    def save(words):
        as_yaml = yaml.dump({"PostProcess": {"character_dict": words}}, allow_unicode=True)
        (tmp_path / "rec" / name).write_text(as_yaml if name.endswith("yml") else "\r\n".join(words), "utf-8-sig")

    save(downloads.ocr_characters()[:95])
    assert "the dictionary has 95 characters, but the model has 6625" in run("check", *flags, cwd=tmp_path).stdout
    for stray in "", "blank":
        save([stray, *downloads.ocr_characters()])
        assert f'line 1 of the dictionary is "{stray}"' in run("check", *flags, cwd=tmp_path).stdout
    save([character + " " * name.endswith("txt") for character in downloads.ocr_characters()])
    texts = predict(start(*flags), saved(image))["texts"]
    assert squeezed(texts) == squeezed(lines) and lines[0][:4] in texts[0]


def test_models_in_the_wrong_places_are_refused():
    def check(*parts_and_ops):
        parts, ops = parts_and_ops[::2], [f"Text{op}Op" for op in parts_and_ops[1::2]]
        done = run("check", "--model", *map(model_file, parts), "--op", *ops)
        assert done.returncode == 1
        return done.stdout

    assert "it needs a DB text detector" in check("rec", "Detection")
    assert "let it depend on a TextDetectionOp" in check("rec", "Recognition")
    assert "it needs a direction classifier" in check("det", "Detection", "det", "Direction")
    done = subprocess.run(example("ocr", ROOT / "bin"), capture_output=True, text=True)
    assert done.returncode == 1 and 'no folder or .onnx file with the word "det" in its name' in done.stderr


def test_a_recogniser_that_decodes_gets_paddles_scores(start, tmp_path):
    """The last class is the blank, and a line's last step is left out."""
    graph = """(float[R, 3] x, int64[S] "x.lod") => (int64[R, 1] ids, float[R, 3] steps, int64[S] "steps.lod") {
        ids = ArgMax <axis = 1> (x)
        steps = Identity(x)
        "steps.lod" = Identity("x.lod")
    }"""
    onnx.save(models.parse(graph), tmp_path / "rec.onnx")
    steps = [[0.8, 0.1, 0.1], [0, 0.1, 0.9], [0.3, 0.6, 0.1], [1, 0, 0], [0, 0, 1], [1, 0, 0]]
    message = request(x=steps)
    message.tensor[0].lod[:] = [0, 4, 6]
    with Brpc(start("--model", "rec.onnx", "--op", "GeneralRecOp").port) as client:
        answer = arrays(client.call(message))
    assert answer["ids"].ravel().tolist() == [0, 2, 1, 0, 2, 0]
    np.testing.assert_allclose(answer["steps"], [[0.7], [0]], rtol=1e-6)


def test_the_client_draws_what_was_read(ocr, tmp_path):
    image, lines = page(5, size=(480, 200))
    image.save(tmp_path / "page.png")
    command = [BINARY, "predict", f"--url=http://127.0.0.1:{ocr.port}/predict", "--draw=drawn", "page.png"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))["result"]
    drawn, (left, top, right, _) = Image.open(tmp_path / "drawn/page.png"), shapely.Polygon(result["boxes"][0]).bounds
    assert squeezed(result["texts"]) == squeezed(lines) and drawn.getpixel((2, 197)) == image.getpixel((2, 197))
    assert drawn.getpixel((int(right - 3), int(top))) != image.getpixel((int(right - 3), int(top))) and left < right


def test_the_client_draws_the_boxes_that_have_texts(serve, tmp_path):
    page(5, size=(480, 200))[0].save(tmp_path / "page.png")
    port = serve(**chain(answering=("det", "rec"))).port
    for folder, query in ("all", ""), ("rec", "?fetch=rec/boxes,texts"), ("bare", "?fetch=rec/boxes"):
        done = run("predict", f"--url=127.0.0.1:{port}/predict{query}", f"--draw={folder}", "page.png", cwd=tmp_path)
        assert done.returncode == 0, done.stdout
    assert (tmp_path / "all/page.png").read_bytes() == (tmp_path / "rec/page.png").read_bytes()
