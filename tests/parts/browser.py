"""Chromium and Firefox, driven through WebDriver."""

import base64
import os
import shutil

import numpy as np
import pytest

from parts import PORTRAIT, sam
from parts.graphs import Net
from parts.instances import FIXTURES, constant_outputs
from parts.pictures import decode
from parts.server import Server, wait_for

_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync"]
_FAKE_CAMERA = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]


def _program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    assert found, f"{names[0]} is not on PATH; .ci/run shows how to install it"
    return found


def _start(name, downloads):
    """The driver's path is given, so that Selenium does not try to download one."""
    from selenium import webdriver

    options = webdriver.ChromeOptions() if name == "chromium" else webdriver.FirefoxOptions()
    options.enable_bidi = True
    if name == "chromium":
        options.binary_location = _program("chromium")
        for flag in ["--headless", *_QUIET, *_FAKE_CAMERA, *["--no-sandbox"] * (os.geteuid() == 0)]:
            options.add_argument(flag)
        preferences = {
            "download.default_directory": str(downloads),
            "profile.default_content_setting_values.automatic_downloads": 1,
        }
        options.add_experimental_option("prefs", preferences)
        return webdriver.Chrome(options, webdriver.ChromeService(_program("chromedriver")))
    options.binary_location = _program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.set_preference("browser.download.folderList", 2)
    options.set_preference("browser.download.dir", str(downloads))
    options.set_preference("browser.download.alwaysOpenPanel", False)
    options.set_preference("media.navigator.streams.fake", True)
    options.set_preference("media.navigator.permission.disabled", True)
    # Otherwise a downloaded WebP opens in a new tab, and the page's own is hidden.
    options.set_preference("browser.download.viewableInternally.enabledTypes", "")
    return webdriver.Firefox(options, webdriver.FirefoxService(_program("geckodriver")))


class Browser:
    """One tab. Elements are named by CSS selectors, and are waited for."""

    def __init__(self, name, downloads):
        self.driver, self.downloads, self.faults = _start(name, downloads), downloads, []
        self.driver.script.add_javascript_error_handler(lambda log: self.faults.append(log.text))
        self.open, self.run = self.driver.get, self.driver.execute_script

    def resize(self, width, height):
        tab, size = self.driver.current_window_handle, {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=tab, viewport=size)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def find(self, selector):
        return wait_for(lambda: self.all(selector), 30)[0]

    def text(self, selector):
        """The visible text of every match."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter((e) => e.checkVisibility()).map((e) => e.innerText).join('\\n')",
            selector,
        )

    def sees(self, selector, words):
        try:
            wait_for(lambda: words in self.text(selector), 30)
        except AssertionError:
            raise AssertionError(
                f"no {words!r} in {selector}:\n{self.text('body')[:3000]}"
            ) from None

    def value(self, selector):
        return self.find(selector).get_property("value")

    def click(self, selector):
        wait_for(lambda: self.find(selector).is_enabled(), 30)
        self.find(selector).click()

    def type(self, selector, text):
        """Replaces what a field holds. A final newline presses Enter."""
        self.run("arguments[0].focus(); arguments[0].select()", self.find(selector))
        self.find(selector).send_keys(text.replace("\n", "\ue007"))

    def choose(self, selector, label):
        from selenium.webdriver.support.select import Select

        labels = "return [...arguments[0].options].map((option) => option.text)"
        wait_for(lambda: label in self.run(labels, self.find(selector)), 30)
        Select(self.find(selector)).select_by_visible_text(label)

    def upload(self, selector, path):
        self.find(selector).send_keys(str(path))

    def segment(self, server, model, file, sees=("#status", "×")):
        """Opens the try-it page, and gives a model a file."""
        self.open(server.url)
        self.choose("#model", model)
        self.upload("#file", file)
        self.sees(*sees)

    def set_option(self, name, text):
        self.run("document.querySelector('details').open = true")
        self.type(f"[name={name}]", f"{text}\n")

    def canvas(self, selector):
        """A canvas's own pixels, as RGBA."""
        url = self.run("return arguments[0].toDataURL()", self.find(selector))
        return decode(base64.b64decode(url.split(",")[1]))

    def boxes(self, selector):
        """The left, top, width and height of every match, in the window."""
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map((e) => e.getBoundingClientRect())"
            ".map(({ x, y, width, height }) => [x, y, width, height])",
            selector,
        )

    def gesture(self, selector, *steps, kind="mouse"):
        """Each step is "down", "up", or a place to move to, as shares of an element's sides."""
        from selenium.webdriver.common.actions.action_builder import ActionBuilder
        from selenium.webdriver.common.actions.pointer_input import PointerInput

        ((left, top, width, height),) = self.boxes(selector)
        actions = ActionBuilder(self.driver, PointerInput(kind, kind), duration=30)
        pointer = actions.pointer_action
        for step in steps:
            if step == "down":
                pointer.pointer_down()
            elif step == "up":
                pointer.pointer_up()
            else:
                pointer.move_to_location(left + step[0] * width, top + step[1] * height)
        actions.perform()

    def download(self, selector):
        """Clicks, and returns the saved file's name and content."""
        for old in self.downloads.iterdir():
            old.unlink()
        self.click(selector)

        def saved():
            files = list(self.downloads.iterdir())
            whole = len(files) == 1 and files[0].suffix not in (".crdownload", ".part")
            return whole and not files[0].name.startswith(".") and files[0].stat().st_size and files

        (file,) = wait_for(saved, 30)
        return file.name, file.read_bytes()

    def clipboard(self):
        """What a paste gives."""
        from selenium.webdriver import Keys

        box = self.run("return document.body.appendChild(document.createElement('textarea'))")
        box.send_keys(Keys.CONTROL, "v")
        return self.run("arguments[0].remove(); return arguments[0].value", box)

    def screenshot(self, selector):
        return decode(base64.b64decode(self.find(selector).screenshot_as_base64))[..., :3]

    def on_screen(self, selector):
        return self.run(
            "const { top, bottom } = arguments[0].getBoundingClientRect();"
            "return top >= 0 && bottom <= innerHeight && bottom > top",
            self.find(selector),
        )

    def visit_ends(self):
        """Checks that the page raised no error and asked nothing of another host."""
        urls = self.run("return performance.getEntriesByType('resource').map((e) => e.name)")
        self.open("about:blank")
        faults, self.faults[:] = self.faults[:], []
        assert not faults and not [url for url in urls if "//127.0.0.1:" not in url]


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    started = Browser(request.param, tmp_path_factory.mktemp("downloads"))
    yield started
    started.driver.quit()


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """A server with every task and no default model, whose first name needs a prompt."""
    store = tmp_path_factory.mktemp("mixed")
    for folder in (FIXTURES / "hf-sam", FIXTURES / "yolo-seg", PORTRAIT):
        (store / folder.name).symlink_to(folder.absolute())
    boxes = shutil.copytree(FIXTURES / "hf-sam", store / "sam-boxes")
    (boxes / "extra/decoder_with_boxes.onnx").replace(boxes / "prompt_encoder_mask_decoder.onnx")
    cones = store / "sam-cones"
    cones.mkdir()
    sam.encoder(cones)
    sam.cone_decoder(cones, "b")
    (cones / "serve.yaml").write_text("preset: sam2")
    anchors = np.tile([[32], [32], [20], [20], [0.9], [1]], (1, 1, 84))
    about = {"task": "segment", "imgsz": "[64, 64]", "stride": "32", "names": "{0: 'thing'}"}
    constant_outputs(store / "things", [anchors, np.ones((1, 1, 16, 16))], about, side=64)
    Net().mix().save(store / "rgb")
    running = Server(store)
    yield running
    running.stop()


@pytest.fixture
def page(browser):
    browser.resize(1100, 900)
    yield browser
    browser.visit_ends()
