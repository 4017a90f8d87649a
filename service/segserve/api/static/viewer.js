// A photo under its mask, with the legend and the timings.
import { post } from "./client.js";
import { $, element, putOnStage, setFile, showList, without } from "./dom.js";
import { instanceColor, outline, paint, transparency } from "./mask.js";
import * as prompts from "./prompts.js";

const MOST_PNG_PIXELS = 4e6; // A larger photo comes as a JPEG, since its PNG would be slow to fetch.
const MOST_NAMES = 30; // More would hide the photo. The legend and the pointer name the rest.
const POINTER_HINT = "Point to see a class";
const FILTERS = ["min_area", "min_score", "connectivity", "classes"];
let classAt, previewing, shown = {};

const line = (name, value) => element("li", element("span", name), element("span", value));

function clearResult() {
  for (const id of ["found", "legend", "timings", "outlines", "names", "pointer", "warnings"]) $(id).replaceChildren();
  $("mask").width = 1; // A new size wipes a canvas.
  classAt = undefined;
  document.body.classList.remove("outdated");
}

export function clear() {
  clearResult();
  shown = {};
  prompts.setFrame(undefined);
  putOnStage();
}

export const forgetPixels = () => (shown.query = undefined);

// `wanted` is the query. While a prompt is missing, only the photo is shown.
export async function show(photo, wanted, signal) {
  const [left, top] = (wanted.roi ?? "0,0").split(",").map(Number);
  // A prompted model answers nothing without a prompt. Its first one also has the photo encoded.
  const plain = { ...without(wanted, prompts.NAMES), ...(prompts.areNeeded() && { points: `${left},${top}` }) };
  const withMask = !prompts.areMissing();
  if (shown.photo !== photo) clear();
  if (!withMask) clearResult();
  document.body.classList.add("outdated");
  $("status").textContent = "Segmenting…";
  try {
    const reply = await post(photo, { ...(withMask ? wanted : plain), format: "json" }, signal);
    const mask = await reply.json(), warnings = [];
    const frame = { left, top, width: mask.width, height: mask.height };
    await loadPixels(photo, without(plain, FILTERS), frame, signal).catch((error) => {
      warnings.push(`The photo itself cannot be shown: ${error.message}`);
    });
    signal.throwIfAborted();
    clearResult();
    shown.photo = photo;
    $("picture").style.setProperty("--ratio", mask.width / mask.height);
    prompts.setFrame(frame);
    if (withMask) showResult(mask, frame, reply.headers.get("Server-Timing") ?? "");
    showList("warnings", warnings);
    $("status").textContent = `${photo.name}, ${mask.width} × ${mask.height}`;
    putOnStage("picture");
  } catch (error) {
    signal.throwIfAborted();
    // After a prompt that failed the photo stays, so that the next one can be tried.
    if (prompts.areNeeded() && withMask) clearResult();
    else clear();
    $("status").textContent = photo.name;
    throw error;
  }
}

// A cut-out has soft edges and a background, which the mask does not show. With no query, it goes.
export async function showCutout(photo, query) {
  previewing?.abort();
  $("preview").hidden = true;
  $("picture").classList.remove("cut-out");
  if (!query) return;
  const { signal } = (previewing = new AbortController());
  const picture = await (await post(photo, query, signal)).blob();
  signal.throwIfAborted();
  setFile($("preview"), picture);
  await $("preview").decode().finally(() => signal.throwIfAborted());
  $("preview").hidden = false;
  $("picture").classList.add("cut-out");
}

// A browser cannot draw every file that the server reads, and turns some another way. An overlay
// with no colour in it is the very pixels that the server decoded.
async function loadPixels(photo, decoding, frame, signal) {
  const format = frame.width * frame.height > MOST_PNG_PIXELS ? "jpeg" : "png";
  const query = { ...decoding, output: "overlay", opacity: 0, format };
  if (shown.query === JSON.stringify(query)) return;
  forgetPixels();
  $("photo").hidden = true;
  const pixels = await (await post(photo, query, signal)).blob();
  signal.throwIfAborted();
  setFile($("photo"), pixels);
  await new Promise((resolve, reject) => {
    $("photo").onload = resolve;
    $("photo").onerror = () => reject(new Error("it is too large for this browser."));
  });
  const alpha = await transparency(photo, frame, !query.roi);
  signal.throwIfAborted();
  URL.revokeObjectURL($("picture").style.getPropertyValue("--alpha").slice(4, -1));
  $("picture").style.setProperty("--alpha", alpha);
  shown.query = JSON.stringify(query);
  $("photo").hidden = false;
}

function showResult(mask, frame, timings) {
  const layers = layersOf(mask);
  classAt = paint($("mask"), mask, layers);
  $("pointer").textContent = POINTER_HINT;
  $("found").textContent = mask.instances ? `Instances: ${layers.length}` : "Classes";
  for (const { name, color, value } of layers) {
    const item = line(name, value);
    item.prepend(element("i"));
    item.firstChild.style.background = `rgb(${color})`;
    $("legend").append(item);
  }
  for (const [, stage, ms] of timings.matchAll(/(\w+);dur=([\d.]+)/g)) $("timings").append(line(stage, `${Number(ms).toFixed(1)} ms`));
  if (!mask.instances) return;
  showOutlines(layers, frame);
  showNames(layers.slice(0, MOST_NAMES), frame);
}

function layersOf({ classes, instances, width, height }) {
  const share = (pixels, percent = (100 * pixels) / (width * height)) => (percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`);
  if (!instances) {
    const largestFirst = [...classes].sort((a, b) => b.pixels - a.pixels);
    return largestFirst.map((own) => ({ ...own, value: share(own.pixels), detail: `id ${own.id}` }));
  }
  const described = (own, index, value = own.score.toFixed(2)) => ({ ...own, color: instanceColor(index), value, detail: `score ${value}` });
  return instances.map((own, index) => described(own, index)).sort((a, b) => b.score - a.score);
}

// Each is a coloured line on a wider black one, since no photo can match both. The best is on top.
function showOutlines(layers, { width, height }) {
  $("outlines").setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (const { rle, color } of layers) {
    const edges = outline(rle);
    for (const [stroke, thickness] of [[`rgb(${color})`, 1.5], ["black", 4]]) {
      const path = document.createElementNS($("outlines").namespaceURI, "path");
      path.setAttribute("d", edges);
      Object.assign(path.style, { stroke, strokeWidth: `${thickness}px` });
      $("outlines").prepend(path);
    }
  }
}

// A name sits on its box, and starts from the side that keeps it within the picture.
function showNames(layers, frame) {
  for (const { name, value, color, bbox: [x, y, width] } of layers) {
    const tag = element("span", `${name} ${value}`);
    const left = (100 * (x - frame.left)) / frame.width, right = 100 - left - (100 * width) / frame.width;
    if (left < 70) tag.style.left = `max(0px, ${left}%)`;
    else tag.style.right = `max(0px, ${right}%)`;
    tag.style.top = `max(0px, ${(100 * (y - frame.top)) / frame.height}% - 1.6em)`;
    tag.style.borderColor = `rgb(${color})`;
    $("names").prepend(tag);
  }
}

$("mask").onpointermove = $("mask").onpointerdown = ({ offsetX, offsetY, target }) => {
  if (!classAt) return;
  const found = classAt(offsetX / target.clientWidth, offsetY / target.clientHeight);
  $("pointer").textContent = found ? `${found.name} (${found.detail})` : "no class";
};
// A finger leaves the picture as soon as it lifts, and its label should stay.
$("mask").onpointerleave = ({ pointerType }) => {
  if (classAt && pointerType === "mouse") $("pointer").textContent = POINTER_HINT;
};
