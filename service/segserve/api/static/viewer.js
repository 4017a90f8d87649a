// The photo under its mask, with the legend and the timings.
import { post } from "./client.js";
import { $, element, showList } from "./dom.js";
import { paint } from "./mask.js";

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

export async function show(photo, query) {
  running?.abort();
  // The old result is dimmed, since hiding it would move a button from under a click.
  for (const id of PARTS) $(id).inert = true;
  $("pointer").textContent = POINTER_HINT;
  const { signal } = (running = new AbortController());
  $("status").textContent = "Segmenting…";
  try {
    const reply = await post(photo, { ...query, format: "json" }, signal);
    const mask = await reply.json(), warnings = [];
    await loadPixels(photo, query, mask, signal).catch((error) => {
      warnings.push(`The photo itself cannot be shown: ${error.message}`);
    });
    signal.throwIfAborted();
    classAt = paint($("mask"), mask);
    showLegend(mask);
    showTimings(reply.headers.get("Server-Timing") ?? "");
    showList("warnings", warnings);
    $("status").textContent = `${photo.name}, ${mask.width} × ${mask.height}`;
    setVisible(true);
  } catch (error) {
    signal.throwIfAborted();
    clear();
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
async function loadPixels(photo, { min_area, connectivity, ...decoding }, { width, height }, signal) {
  const format = width * height > MOST_PNG_PIXELS ? "jpeg" : "png";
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
  signal.throwIfAborted();
  shown = { photo, query: JSON.stringify(query) };
  $("photo").hidden = false;
}

export const forgetPixels = () => (shown = {});

function showLegend({ classes, width, height }) {
  const largestFirst = [...classes].sort((a, b) => b.pixels - a.pixels);
  $("legend").replaceChildren(
    ...largestFirst.map(({ name, color, pixels }) => {
      const item = line(name, `${((100 * pixels) / (width * height)).toFixed(1)}%`);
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
  $("pointer").textContent = found ? `${found.name} (id ${found.id})` : "no class";
};
// A finger leaves the picture as soon as it lifts, and its label should stay.
$("mask").onpointerleave = ({ pointerType }) => {
  if (pointerType === "mouse") $("pointer").textContent = POINTER_HINT;
};
