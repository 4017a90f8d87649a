// The try-it page. Whatever comes from the server or a file name is set as text, never as HTML.
import { paint } from "./mask.js";

const $ = (id) => document.getElementById(id);
// Label, query and file ending.
const DOWNLOADS = [
  ["Mask (PNG)", { output: "mask", format: "png" }, "png"],
  ["Mask (JSON, RLE)", { output: "mask", format: "json" }, "json"],
  ["Mask (npy)", { output: "mask", format: "npy" }, "npy"],
  ["Overlay (PNG)", { output: "overlay" }, "png"],
  ["Cut-out (PNG)", { output: "cutout" }, "png"],
  ["Polygons (GeoJSON)", { output: "polygons" }, "geojson"],
  ["Confidence (PNG)", { output: "confidence" }, "png"],
  ["Probabilities (npy)", { output: "probabilities", format: "npy" }, "npy"],
];
let models = [], photo, classAt, running, recheck;

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const line = (name, value) => element("li", element("span", name), element("span", value));
const chosenModel = () => models.find((model) => model.name === $("model").value);
const segmentUrl = (query) =>
  new URL(`segment?${new URLSearchParams({ model: $("model").value, ...query })}`, location.href);

async function call(url, init = {}) {
  const key = $("key").value.trim();
  const reply = await fetch(url, { ...init, headers: key ? { "X-API-Key": key } : {} }).catch(
    (error) => {
      throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
    },
  );
  if (reply.ok) return reply;
  if (reply.status === 401) {
    $("login").hidden = false;
    throw new Error(key ? "That API key is wrong." : "This server needs an API key.");
  }
  const problem = await reply.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered ${reply.status}.`);
}

// Runs what the user asked for, and puts any failure into words.
const attempt = (action) => async (event) => {
  $("error").hidden = true;
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    $("error").textContent = error.message;
    $("error").hidden = false;
    $("status").textContent = "";
  }
};

async function listModels() {
  const before = $("model").value;
  ({ models } = await (await call("models")).json());
  const ready = models.filter((model) => model.state === "ready");
  $("model").replaceChildren(...ready.map(({ name }) => new Option(name, name, false, name === before)));
  const notices = models
    .filter((model) => model.error || model.state === "loading")
    .map(({ name, error }) => (error ? `${name} failed to load. ${error}` : `${name} is loading.`));
  if (!models.length) notices.push("The store has no models. Copy a model folder into it.");
  $("failures").replaceChildren(...notices.map((text) => element("li", text)));
  clearTimeout(recheck);
  if (!ready.length || models.some((model) => model.state === "loading")) {
    recheck = setTimeout(attempt(listModels), 1500);
  }
  if ($("model").value !== before) await showModel();
}

async function showModel() {
  const model = chosenModel(), before = $("output").value;
  if (!model) return;
  const facts = `${model.classes.length} classes, on ${model.provider}`;
  $("about").textContent = model.description ? `${model.description} (${facts})` : facts;
  $("notes").replaceChildren(...model.notes.map((note) => element("li", `Note: ${note}.`)));
  const usable = ({ output, format }) =>
    model.outputs.includes(output) && !(model.scores === "multilabel" && format === "png");
  $("output").replaceChildren(
    ...DOWNLOADS.flatMap(([label, query], index) =>
      usable(query) ? new Option(label, index, false, String(index) === before) : [],
    ),
  );
  showCommand();
  await segment();
}

function chosenOutput() {
  const [, query, ending] = DOWNLOADS[$("output").value || 0];
  return { url: segmentUrl(query), file: `${query.output}.${ending}` };
}

function showCommand() {
  const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;
  const { url, file } = chosenOutput();
  const key = $("key").value ? ' -H "X-API-Key: $SEGSERVE_API_KEY"' : "";
  const body = quote(`@${photo?.name ?? "photo.jpg"}`);
  $("curl").textContent = `curl${key} --data-binary ${body} ${quote(url)} -o ${file}`;
}

async function usePhoto(file) {
  if (!file) return;
  photo = file;
  showCommand();
  await (chosenModel() ? segment() : listModels());
}

async function segment() {
  if (!photo) return;
  running?.abort();
  const { signal } = (running = new AbortController());
  const post = (query) => call(segmentUrl(query), { method: "POST", body: photo, signal });
  const show = (visible) => {
    for (const id of ["picture", "view", "result"]) $(id).hidden = !visible;
    $("hint").hidden = visible;
    $("download").disabled = !visible;
  };
  show(false);
  $("status").textContent = "Segmenting…";
  const reply = await post({ format: "json" });
  const mask = await reply.json();
  classAt = paint($("mask"), mask);
  showLegend(mask);
  showTimings(reply.headers.get("Server-Timing") ?? "");
  $("status").textContent = `${photo.name}, ${mask.width} × ${mask.height}`;
  // A browser cannot draw every file that the server reads, such as TIFF; then the mask stands alone.
  $("photo").hidden = false;
  $("photo").onerror = () => {
    $("photo").hidden = true;
    $("status").textContent += ". This browser cannot show the photo itself.";
  };
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(photo);
  show(true);
}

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

async function download() {
  const { url, file } = chosenOutput();
  const result = await (await call(url, { method: "POST", body: photo })).blob();
  const link = Object.assign(element("a"), { href: URL.createObjectURL(result), download: file });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function copyCommand() {
  getSelection().selectAllChildren($("curl"));
  // The clipboard API exists only on HTTPS and localhost.
  await (navigator.clipboard?.writeText($("curl").textContent) ?? document.execCommand("copy"));
}

function showPointer({ offsetX, offsetY, target }) {
  const found = classAt(offsetX / target.clientWidth, offsetY / target.clientHeight);
  $("pointer").textContent = found ? `${found.name} (id ${found.id})` : "no class";
}

const setOpacity = () => ($("mask").style.opacity = $("opacity").value / 100);

$("pick").onclick = () => $("file").click();
$("file").onchange = attempt(() => {
  const [file] = $("file").files;
  $("file").value = "";
  return usePhoto(file);
});
$("sample").onclick = attempt(async () =>
  usePhoto(new File([await (await call("static/sample.jpg")).blob()], "astronaut.jpg")),
);
document.ondragover = (event) => event.preventDefault();
document.ondrop = attempt((event) => (event.preventDefault(), usePhoto(event.dataTransfer.files[0])));
document.onpaste = attempt((event) => usePhoto(event.clipboardData.files[0]));
$("login").onsubmit = attempt((event) => (event.preventDefault(), showCommand(), listModels()));
$("model").onchange = attempt(showModel);
$("output").onchange = showCommand;
$("download").onclick = attempt(download);
$("copy").onclick = attempt(copyCommand);
$("opacity").oninput = setOpacity;
$("mask").onpointermove = $("mask").onpointerdown = showPointer;
setOpacity();
showCommand();
attempt(listModels)();
