// The try-it page: what the user has chosen, and what each event does to it.
import * as camera from "./camera.js";
import { Refused, SAMPLE, Unreachable, access, call, post } from "./client.js";
import { $, filled, offer, putOnStage, reportingTo, showList } from "./dom.js";
import * as output from "./output.js";
import * as prompts from "./prompts.js";
import * as video from "./video.js";
import * as viewer from "./viewer.js";

const POLL_MS = 2000;
// These mean something else to each model, so they are not carried over to the next.
const MODELS_OWN = ["classes", "min_score", "tile"];
const PHOTOS_OWN = ["bands", "range", "page", "pixel_size"];
const fields = $("options").elements, outputFields = $("output-options").elements;

// The source is a file or the camera, and its medium is photo, video or camera.
let source, medium = "photo", sample, videoResult, running;
let models = [], picked, described, polling = false, waiting = false;

const chosenEntry = () => models.find(({ name }) => name === $("model").value);
// Only a load tells what a model can do. What it told still holds once the server has closed it again.
function chosenModel() {
  const entry = chosenEntry();
  if (entry?.state === "ready") return entry;
  const isSame = entry && entry.name === described?.name && (entry.version ?? described.version) === described.version;
  return isSame ? described : undefined;
}
const options = () => ({ model: $("model").value, ...filled($("options")), ...prompts.query() });
const attempt = (action) =>
  reportingTo("error", async (event) => {
    waiting = false;
    try {
      await action(event);
    } catch (error) {
      waiting = error instanceof Unreachable;
      throw error;
    }
  });

async function listModels() {
  const listed = await (await call("models")).json();
  models = listed.models;
  $("login").hidden = true;
  const ready = models.filter(({ state }) => state === "ready");
  const before = $("model").value;
  const isUsable = ({ name, state }) => state === "ready" || state === "idle" || (state === "loading" && name === before);
  const names = models.filter(isUsable).map(({ name }) => name);
  // A model that needs no prompt shows a result at once, so it is the better one to start with.
  const first = names.includes(before) ? before : ready.find(({ task }) => task !== "prompted")?.name;
  offer($("model"), names, [picked, listed.default, first].find((name) => names.includes(name)));
  if (before && !names.includes(before)) {
    const now = names.length ? `, so ${$("model").value} is chosen` : "";
    Object.assign($("replaced"), { textContent: `${before} is no longer served${now}.`, hidden: false });
  }
  const none = ["The store has no models. Copy a model folder into it."];
  showList("failures", models.length ? models.flatMap(notice) : none);
  showAbout();
}

// Asking for a version's description loads it.
async function loadChosen(signal) {
  const { name } = chosenEntry();
  const describe = async (text) => (await call(`models/${encodeURIComponent(text)}`, { signal })).json();
  $("status").textContent = `${name} is loading.`;
  let model = await describe(name);
  if (model.state !== "ready" && model.version !== null) model = await describe(`${name}@${model.version}`);
  $("status").textContent = "";
  if (model.state !== "ready") throw new Error(String(notice(model)) || `${name} has changed; choose it again.`);
  models = models.map((entry) => (entry.name === name ? model : entry));
  showControls();
}

function showAbout() {
  const count = described?.classes.length;
  const facts = described ? [`${count} ${count === 1 ? "class" : "classes"}, on ${described.provider}`] : [];
  if (chosenEntry()?.state === "idle") facts.push("idle until it is used");
  $("about").textContent = described?.description ? `${described.description} (${facts.join("; ")})` : facts.join("; ");
}

function notice({ name, state, error }) {
  if (!error) return state === "loading" ? `${name} is loading.` : [];
  const cause = error.startsWith(`${name}: `) ? error.slice(name.length + 2) : error;
  return `${name} failed to load${state !== "failed" ? ", so its earlier copy serves" : ""}: ${cause}`;
}

const isDescribed = (model) => JSON.stringify({ ...model, error: null }) === JSON.stringify({ ...described, error: null });

function describeModel(model) {
  if (model?.name !== described?.name) for (const name of MODELS_OWN) fields[name].value = "";
  described = model;
  showAbout();
  const notes = [model?.ambiguity, ...(model?.notes ?? [])].filter(Boolean);
  showList("notes", notes.map((note) => `Note: ${note}.`));
  fields.min_score.placeholder = model?.task === "prompted" ? "none; 0.88 for Everything" : (model?.min_score ?? "");
  prompts.offerFor(model?.options ?? []);
  viewer.forgetPixels();
}

// Offers what this model can do with this medium.
function showControls() {
  const model = chosenModel(), foreign = medium === "photo" ? ["smooth"] : PHOTOS_OWN;
  if (!isDescribed(model)) describeModel(model);
  for (const field of fields) {
    field.disabled = field.parentNode.hidden = foreign.includes(field.name) || (Boolean(model) && !model.options.includes(field.name));
  }
  const inForce = Object.entries(filled($("options"))).map((pair) => pair.join("="));
  $("in-force").textContent = inForce.length ? `: ${inForce.join(", ")}` : "";
  $("camera").setAttribute("aria-pressed", medium === "camera");
  output.offerFor(model, medium);
  showCommand();
}

function showCommand() {
  output.showFields();
  if (!chosenModel()) output.showNoCommand("");
  else if (medium === "camera") output.showNoCommand("A program can send frames to the WebSocket at /stream.");
  else if (prompts.areMissing()) output.showNoCommand("Click an object in a photo to get its command.");
  else output.showCommand(source, options(), source === sample);
}

// Every change comes here. It stops what is running, takes away what is no longer true, and asks again.
async function refresh() {
  running?.abort();
  const { signal } = (running = new AbortController());
  showControls();
  video.clear();
  viewer.showCutout();
  $("download").disabled = true;
  if (chosenEntry() && !chosenModel() && (source || picked === chosenEntry().name)) {
    viewer.clear();
    await loadChosen(signal);
  }
  if (source && chosenModel() && medium === "photo") return showPhoto(signal);
  viewer.clear();
  $("status").textContent = "";
  if (!source) return putOnStage("hint");
  if (!chosenModel()) return void ($("status").textContent = `${source.name ?? "The camera"} is waiting for a model.`);
  if (prompts.areNeeded()) throw new Error(`${$("model").value} needs a click on a photo. Choose another model for video.`);
  const query = output.chosenQuery(options());
  return medium === "camera" ? camera.stream(source, query, signal) : showVideo(query, signal);
}

// Download works while the result is on its way, since a field's change comes just before a click on it.
async function allowingDownload(result) {
  $("download").disabled = prompts.areMissing();
  return result.catch((error) => {
    if (error.name !== "AbortError") $("download").disabled = true;
    throw error;
  });
}

async function showPhoto(signal) {
  try {
    await allowingDownload(viewer.show(source, output.queryFor("mask", options()), signal));
  } catch (error) {
    if (error instanceof Refused && prompts.takeBack()) await refresh();
    throw error;
  }
  prompts.accept();
  showCutout();
}

const showCutout = reportingTo("output-error", () => {
  const query = output.chosenQuery(options());
  return viewer.showCutout(source, query.output === "cutout" && !$("download").disabled && query);
});

async function showVideo(query, signal) {
  videoResult = video.fetchResult(source, query, signal);
  await video.play(source, await allowingDownload(videoResult), signal);
}

function download() {
  if (medium === "video") return output.download(source, videoResult);
  return output.download(source, post(source, output.chosenQuery(options())).then((reply) => reply.blob()));
}

// A photo's mask is the same for every output, so it is not asked for again.
function changeOutput() {
  if (medium !== "photo") return attempt(refresh)();
  showCommand();
  showCutout();
}

async function connect() {
  await listModels();
  await refresh();
}

// Follows the store. It leaves errors alone, unless the model changed or the server is back.
async function poll() {
  if (polling || document.hidden || !$("login").hidden) return;
  polling = true;
  const isUp = await listModels().then(() => true, (error) => showList("failures", [error.message]));
  polling = false;
  if (!isDescribed(chosenModel()) || (isUp && waiting)) attempt(refresh)();
}

// With no arguments, the page is emptied.
async function use(chosen, itsMedium = "photo") {
  if (medium === "camera") camera.close(source);
  source = chosen;
  medium = itsMedium;
  prompts.reset();
  URL.revokeObjectURL($("pasted").href);
  $("pasted").hidden = true;
  await refresh();
  if (source && !chosenModel()) await connect();
}

const useFile = (file) => use(file, video.isVideo(file) ? "video" : "photo");

async function useSample() {
  sample = new File([await (await call(SAMPLE)).blob()], "astronaut.jpg");
  await use(sample);
}

async function toggleCamera() {
  await (medium === "camera" ? use() : use(await camera.open(), "camera"));
}

async function useDropped({ files: [file], items }) {
  const isFolder = [...items].some((item) => item.webkitGetAsEntry()?.isDirectory);
  if (file && !isFolder) return useFile(file);
  await use();
  if (isFolder) throw new Error("That is a folder. Drop one photo, or run segserve segment on the folder.");
  throw new Error("That is no file. Save the photo, then drop it here.");
}

// Browsers call every pasted picture image.png, and no such file exists.
function usePasted(file) {
  const named = new File([file], file.name.replace(/^image\./, `pasted-${Date.now()}.`), { type: file.type });
  const shown = useFile(named);
  Object.assign($("pasted"), { hidden: false, download: named.name, href: URL.createObjectURL(named) });
  return shown;
}

function showOpacity() {
  $("mask").style.opacity = $("opacity").value / 100;
  showCommand();
}

access.onRefusal = () => {
  $("login").hidden = false;
  showCommand();
};
$("login").onsubmit = attempt((event) => {
  event.preventDefault();
  access.key = $("key").value.trim();
  return connect();
});
$("dismiss").onclick = () => {
  $("error").hidden = $("output-error").hidden = true;
};
$("pick").onclick = () => $("file").click();
$("file").onchange = () => {
  const [file] = $("file").files;
  $("file").value = "";
  if (file) attempt(useFile)(file);
};
$("sample").onclick = attempt(useSample);
$("camera").onclick = attempt(toggleCamera);
document.ondragover = (event) => event.preventDefault();
document.ondrop = attempt((event) => {
  event.preventDefault();
  return useDropped(event.dataTransfer);
});
document.onpaste = ({ clipboardData: { files } }) => void (files[0] && attempt(usePasted)(files[0]));
$("model").onchange = attempt(() => {
  picked = $("model").value;
  $("replaced").hidden = true;
  return refresh();
});
$("options").onchange = attempt(refresh);
$("options").onsubmit = $("output-options").onsubmit = (event) => event.preventDefault();
// A cut-out has one background, so the later of the two fields empties the other.
outputFields.background.oninput = () => void (outputFields.background_image.value = "");
outputFields.background_image.onchange = () => void (outputFields.background.value = "");
$("output-options").oninput = showCommand;
$("output").onchange = $("output-options").onchange = changeOutput;
$("opacity").oninput = window.onpageshow = showOpacity;
$("opacity").onchange = () => void (output.chosenQuery(options()).output === "overlay" && changeOutput());
prompts.listen(attempt(refresh));
$("download").onclick = reportingTo("output-error", download);
$("copy").onclick = reportingTo("output-error", output.copyCommand);
document.onvisibilitychange = poll;
setInterval(poll, POLL_MS);
showOpacity();
attempt(connect)();
