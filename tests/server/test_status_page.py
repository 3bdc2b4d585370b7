"""The page at /, in headless Chromium. Its screenshots go to target/test/screenshots."""

import base64
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from support import ROOT, WORK, configs, downloads, images, models, triton
from support.clients import Brpc
from support.configs import node, service, workflow
from support.load import Load
from support.pipelines import HOUSE_TEXT, local, write_config
from support.server import wait_for

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(need):
    need("chromium")
    with sync_playwright() as playwright:
        # It resolves no name, so it reaches nothing but the test's server.
        closed = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=closed)


@pytest.fixture
def visit(browser):
    """visit(server) opens its page. A script's error, a dialog or a request to anywhere else fails the test."""
    faults, context = [], browser.new_context(viewport={"width": 1280, "height": 860})

    def visit(server):
        page, url = context.new_page(), f"http://127.0.0.1:{server.port}/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url)
        return page

    yield visit
    context.close()
    assert not faults


def shoot(page, name):
    page.screenshot(path=WORK / f"screenshots/{name}.png", full_page=True)


def send(page, text):
    page.fill("#body", text)
    page.click("#send")


def drop(page, file):
    script = """(data) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], "dropped"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, base64.b64encode(file).decode())


def canvas(page):
    data = page.evaluate("document.getElementById('picture').toDataURL()")
    return Image.open(io.BytesIO(base64.b64decode(data.split(",")[1]))).convert("RGB")


def names_in_graph(page):
    return page.locator(".graph g text:first-of-type")


def test_the_example_shows_its_graph_and_model_and_answers_its_own_form(visit, start):
    page = visit(start("--flagfile=conf/proj.conf", cwd=ROOT))
    expect(page.locator("#state")).to_have_text("ready")
    expect(names_in_graph(page)).to_have_text(["general_reader_0", "general_infer_0", "general_response_0"])
    for words in "ONNX Runtime", "[-1, 13]", "version 1, generation 1", "None has run yet":
        expect(page.locator("#models")).to_contain_text(words)
    page.click("#send")
    expect(page.locator("#reply")).to_contain_text('{"price":[[')
    expect(page.locator("#totals")).to_contain_text("Answered since start1")
    send(page, '{"x": [1, 2]}')
    expect(page.locator("#outcome")).to_contain_text("400: ")
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    shoot(page, "phone")


@pytest.mark.parametrize(
    ("engine", "rows", "words"),
    [
        ("", 1, "1 row(s) on average, as clients sent them"),
        ("runtime_thread_num: 1 batch_infer_size: 4", 4, "4 row(s) on average, because 100% reached the size limit"),
        ("runtime_thread_num: 1 queue_delay_us: 2000", 1, "because 100% ran when the queue delay was over"),
    ],
)
def test_live_figures_and_the_reason_for_the_batch_size(visit, serve, engine, rows, words):
    server = serve({"GeneralModelService": models.heavy_plus(1, 1024)}, engine=engine)
    page = visit(server)
    with Load([Brpc(server.port)], lambda client, _: client.infer(x=np.ones((rows, 1), np.float32))):
        expect(page.locator(".why")).to_contain_text("Lately")
        expect(page.locator(".why")).to_contain_text(words)
        expect(page.locator("#models")).to_contain_text("p99 ≤")
        assert float(page.locator("#totals b").first.text_content().replace(",", "")) > 1


def test_reloads_appear_in_a_history_that_stays_open(visit, serve, tmp_path):
    server = serve(models.plus(1), "--reload_settle_ms=10")
    page = visit(server)
    page.click("summary")
    (tmp_path / "m/marker").write_text("2")
    expect(page.locator("details")).to_contain_text("as generation 2")
    (tmp_path / "m/model.onnx").write_text("broken")
    (tmp_path / "m/marker").write_text("3")
    expect(page.locator("#models .problem")).to_contain_text("The last reload failed")
    expect(page.locator("details tr")).to_contain_text(["failed", "generation 2", "generation 1"])
    expect(page.locator("details table")).to_be_visible()
    shoot(page, "reloads")
    server.process.kill()
    expect(page.locator("#state")).to_have_text("unreachable")


def test_a_repositorys_history_follows_a_name_through_its_versions(repository, tmp_path):
    flags = "--model-control-mode=poll", "--repository-poll-secs=1"
    server = repository({"m": (triton.config(), models.plus(1))}, *flags)
    triton.write(tmp_path, {"m": (None, {2: models.plus(2)})})
    wait_for(lambda: server.model()["version"] == 2)
    loads = [(each["version"], each["result"]) for each in server.model()["history"]]
    assert loads == [(1, "success"), (2, "success")]


def test_text_from_configs_models_and_requests_stays_text(visit, start, tmp_path):
    model = models.identity("string", "N")
    model.graph.input[0].name = model.graph.node[0].input[0] = MARKUP
    model.graph.output[0].name = model.graph.node[0].output[0] = "labels"
    nodes = node("in", "Reader"), node(MARKUP, "Infer", "in"), node("out", "Response", MARKUP)
    parts = {"workflows": workflow(f"w{MARKUP}", *nodes), "services": service(MARKUP, f"w{MARKUP}")}
    page = visit(start(configs.write(tmp_path, {MARKUP: model}, **parts)))
    for part in "#services", "#models h3", "#models table >> nth=0", ".graph svg", "#service":
        expect(page.locator(part)).to_contain_text(MARKUP)
    send(page, f'{{"{MARKUP}": ["{MARKUP}"]}}')
    expect(page.locator("#reply")).to_contain_text(MARKUP)
    expect(page.locator("#findings li")).to_have_text([MARKUP])
    send(page, f'{{"no{MARKUP}": 1}}')
    expect(page.locator("#outcome")).to_contain_text(f"no{MARKUP}")
    assert page.locator("img").count() == 0


def test_an_ensemble_is_drawn_with_its_branches(visit, repository):
    step, plus = triton.step, (triton.config(), models.plus(1))
    adder = triton.config() + triton.tensor("input", "z")
    steps = [step("left", {"x": "x"}, {"y": "a"}), step("right", {"x": "x"}, {"y": "b"})]
    steps += [step("more", {"x": "a"}, {"y": "c"}), step("sum", {"x": "c", "z": "b"}, {"y": "y"})]
    add = models.parse("(float[N, W] x, float[N, W] z) => (float[N, W] y) { y = Add(x, z) }")
    all_models = {"all": (triton.ensemble(*steps), None), "left": plus, "right": plus, "more": plus}
    server = repository({**all_models, "sum": (adder, add), "lost": (triton.config(), None)}, "--exit-on-error=false")
    nodes = next(each for each in server.status()["services"] if each["name"] == "all")["graphs"][0]["nodes"]
    assert {each["name"]: [nodes[i]["name"] for i in each["inputs"]] for each in nodes} == {
        **{"request": [], "left": ["request"], "right": ["request"]},
        **{"more": ["left"], "sum": ["right", "more"], "reply": ["sum"]},
    }
    page = visit(server)
    expect(page.locator("#problems")).to_contain_text("lost did not load")
    expect(page.locator("#state")).to_have_text("not ready")
    expect(page.locator('[aria-label="The workflow all"] > path')).to_have_count(6)
    page.select_option("#service", "all")
    page.click("#send")
    expect(page.locator("#reply")).to_contain_text('{"y":[[3')
    shoot(page, "ensemble")


def test_a_pipeline_is_drawn_and_called_in_its_own_protocol(visit, start, tmp_path):
    page = visit(start(write_config(tmp_path, name="predict", op={"uci": local(ROOT / "conf/uci_housing")})))
    expect(names_in_graph(page)).to_have_text(["request", "uci", "reply"])
    page.click("#send")
    expect(page.locator("#outcome")).to_contain_text("Answered")
    send(page, f'{{"key": ["x"], "value": ["{HOUSE_TEXT}"]}}')
    expect(page.locator("#reply")).to_contain_text("18.901152")
    send(page, '{"key": ["x"], "value": ["nonsense"]}')
    expect(page.locator("#outcome")).to_contain_text("err_no")


def test_with_a_token_the_page_asks_for_it(visit, serve, tmp_path):
    (tmp_path / "token").write_text("open-sesame")
    page = visit(serve({"private": models.plus(1)}, "--token_file=token"))
    for attempt, words in ("wrong π", "needs a token"), ("open-sesame", "not one of"):
        expect(page.locator("#login")).to_contain_text(words)
        assert "private" not in page.content()
        page.fill("#token", attempt)
        page.press("#token", "Enter")
    page.click("#send")
    expect(page.locator("#reply")).to_contain_text('{"y":[[1')


def test_a_dropped_page_gets_its_boxes_where_its_text_is(visit, start):
    server = start(command=[ROOT / "bin/example", "ocr", downloads.ocr_models(), "--port=0"])
    page, (sheet, _) = visit(server), images.page(3, "skewed", (640, 360))
    # Stored on its side, as a phone does.
    (exif := Image.Exif())[0x112] = 6
    file = images.saved(sheet.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95)
    answer = images.predict(server, file)
    expect(page.locator("#drop")).to_be_visible()
    drop(page, b"no image")
    expect(page.locator("#outcome")).to_contain_text("400: ")
    drop(page, file)
    expect(page.locator("#outcome")).to_contain_text("Answered")
    expect(page.locator("#findings li")).to_have_text(answer["texts"])
    drawn = canvas(page)
    assert len(answer["boxes"]) >= 4 and drawn.size == (1600, 900)
    for box in np.array(answer["boxes"]) * 2.5:
        red, _, blue = drawn.getpixel(tuple(box[2:].mean(axis=0).round()))
        assert blue - red > 100
    shoot(page, "ocr")


@pytest.mark.full
def test_a_chosen_photograph_gets_its_labels(visit, start):
    page = visit(start(command=[ROOT / "bin/example", "classify", "--port=0"]))
    expect(page.locator("#drop")).to_be_visible()
    page.set_input_files("#file", downloads.photos() / "coffee.png")
    expect(page.locator("#outcome")).to_contain_text("Answered")
    expect(page.locator("#findings li").first).to_contain_text("espresso")
    red, _, blue = canvas(page).getpixel((22, 22))
    assert blue > red
    shoot(page, "classify")


def test_many_models_are_filtered_and_an_unload_moves_nothing(visit, repository):
    many = {f"m{number:02}": (triton.config(), models.plus(number)) for number in range(14)}
    server = repository(many, "--model-control-mode=explicit", "--load-model=*")
    page = visit(server)
    expect(page.locator("#models")).to_contain_text("12 of 14 shown")
    page.fill("#filter", "M1")
    expect(page.locator("#models h3")).to_have_text(["m10", "m11", "m12", "m13"])
    page.locator("summary").nth(1).click()
    page.select_option("#service", "m10")
    page.fill("#body", '{"x": [[5]]}')
    for order, count, outcome in ("unload", 3, "#outcome.bad"), ("load", 4, "#outcome.good"):
        triton.plain(server.port, "POST", f"/v2/repository/models/m10/{order}")
        expect(page.locator("#models h3")).to_have_count(count)
        expect(page.locator("section:has(details[open]) h3")).to_have_text("m11")
        page.click("#send")
        expect(page.locator(outcome)).to_be_visible()
    expect(page.locator("#reply")).to_contain_text("[[15")
