// The photo under its mask, with the legend and the timings.
import { post } from "./client.js";
import { $, element, showList } from "./dom.js";
import { instanceColor, paint, transparency } from "./mask.js";
import * as prompts from "./prompts.js";

const MOST_PNG_PIXELS = 4e6; // A larger photo comes as a JPEG, since its PNG would be slow to fetch.
const POINTER_HINT = "Point at the picture to see its class";
const PARTS = ["picture", "view", "result"];
let running, classAt, shown = {};

const line = (name, value) => element("li", element("span", name), element("span", value));

export function clear() {
  running?.abort();
  setVisible(false);
  showList("warnings", []);
  $("status").textContent = "";
}

// `wanted` is the query. Without `withMask`, only the photo is shown.
export async function show(photo, wanted, withMask) {
  const [left, top] = (wanted.roi ?? "0,0").split(",").map(Number);
  // A prompted model answers nothing without a prompt. Its first one also has the photo encoded.
  const anyPrompt = $("prompts").hidden ? {} : { points: `${left},${top}` };
  const { points, negative_points, boxes, ...unprompted } = wanted;
  const query = withMask ? wanted : { ...unprompted, ...anyPrompt };
  running?.abort();
  // The old result is dimmed, since hiding it would move a button from under a click.
  for (const id of PARTS) $(id).inert = id !== "picture" || $("prompts").hidden || shown.photo !== photo;
  $("pointer").textContent = POINTER_HINT;
  const { signal } = (running = new AbortController());
  $("status").textContent = "Segmenting…";
  try {
    const reply = await post(photo, { ...query, format: "json" }, signal);
    const mask = await reply.json(), warnings = [];
    const frame = { left, top, width: mask.width, height: mask.height };
    await loadPixels(photo, { ...unprompted, ...anyPrompt }, frame, signal).catch((error) => {
      warnings.push(`The photo itself cannot be shown: ${error.message}`);
    });
    signal.throwIfAborted();
    const layers = withMask ? layersOf(mask) : [];
    classAt = paint($("mask"), mask, layers);
    prompts.setFrame(frame);
    showLegend(layers, mask);
    showTimings(reply.headers.get("Server-Timing") ?? "");
    showList("warnings", warnings);
    $("status").textContent = `${photo.name}, ${mask.width} × ${mask.height}`;
    setVisible(true);
  } catch (error) {
    signal.throwIfAborted();
    // After a refused prompt the photo stays, so that the next one can be tried.
    if (!$("prompts").hidden && shown.photo === photo && withMask) {
      classAt = paint($("mask"), shown.frame, []);
      $("legend").replaceChildren();
      setVisible(true);
    } else clear();
    $("status").textContent = photo.name;
    throw error;
  }
}

function setVisible(visible) {
  for (const id of PARTS) Object.assign($(id), { hidden: !visible, inert: false });
  $("hint").hidden = visible;
}

// A browser cannot draw every file that the server reads, and turns some another way. An overlay
// with no colour in it is the very pixels that the server decoded.
async function loadPixels(photo, { min_area, min_score, connectivity, classes, ...decoding }, frame, signal) {
  const format = frame.width * frame.height > MOST_PNG_PIXELS ? "jpeg" : "png";
  const query = { ...decoding, output: "overlay", opacity: 0, format };
  if (shown.photo === photo && shown.query === JSON.stringify(query)) return;
  shown = {};
  $("photo").hidden = true;
  const pixels = await (await post(photo, query, signal)).blob();
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(pixels);
  await new Promise((resolve, reject) => {
    $("photo").onload = resolve;
    $("photo").onerror = () => reject(new Error("it is too large for this browser."));
  });
  const alpha = await transparency(photo, frame, !query.roi);
  signal.throwIfAborted();
  URL.revokeObjectURL($("picture").style.getPropertyValue("--alpha").slice(4, -1));
  $("picture").style.setProperty("--alpha", alpha);
  shown = { photo, frame, query: JSON.stringify(query) };
  $("photo").hidden = false;
}

export const forgetPixels = () => (shown = {});

function layersOf({ classes, instances, width, height }) {
  const share = (pixels, percent = (100 * pixels) / (width * height)) => (percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`);
  if (!instances) {
    const largestFirst = [...classes].sort((a, b) => b.pixels - a.pixels);
    return largestFirst.map((own) => ({ ...own, value: share(own.pixels), detail: `id ${own.id}` }));
  }
  const described = (own, index, value = own.score.toFixed(2)) => ({ ...own, color: instanceColor(index), value, detail: `score ${value}` });
  return instances.map((own, index) => described(own, index)).sort((a, b) => b.score - a.score);
}

function showLegend(layers, { instances }) {
  $("found").textContent = instances ? `Instances: ${layers.length}` : "Classes";
  $("legend").replaceChildren(
    ...layers.map(({ name, color, value }) => {
      const item = line(name, value);
      item.prepend(element("i"));
      item.firstChild.style.background = `rgb(${color})`;
      return item;
    }),
  );
}

function showTimings(header) {
  const stages = [...header.matchAll(/(\w+);dur=([\d.]+)/g)];
  $("timings").replaceChildren(...stages.map(([, name, ms]) => line(name, `${Number(ms).toFixed(1)} ms`)));
}

$("mask").onpointermove = $("mask").onpointerdown = ({ offsetX, offsetY, target }) => {
  const found = classAt(offsetX / target.clientWidth, offsetY / target.clientHeight);
  $("pointer").textContent = found ? `${found.name} (${found.detail})` : "no class";
};
// A finger leaves the picture as soon as it lifts, and its label should stay.
$("mask").onpointerleave = ({ pointerType }) => {
  if (pointerType === "mouse") $("pointer").textContent = POINTER_HINT;
};
