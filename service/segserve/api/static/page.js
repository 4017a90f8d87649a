// The try-it page: what the user has chosen, and what each event does to it.
import { SAMPLE, Unreachable, access, call } from "./client.js";
import { $, filled, offer, reportingTo, showList } from "./dom.js";
import * as output from "./output.js";
import * as prompts from "./prompts.js";
import * as viewer from "./viewer.js";

const POLL_MS = 2000;
let models = [], picked, photo, sample, described, polling = false, waiting = false;

const chosenModel = () => models.find(({ name }) => name === $("model").value);
const options = () => ({ ...(chosenModel() && { model: $("model").value }), ...filled($("options")), ...prompts.query() });
const showCommand = () => output.showCommand(photo, options(), photo === sample);
const preview = reportingTo("output-error", () => output.preview($("download").disabled ? undefined : photo, options()));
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
  const names = ready.map(({ name }) => name);
  const before = $("model").value;
  offer($("model"), names, picked ?? listed.default);
  if (before && !names.includes(before)) {
    const now = names.length ? `, so ${$("model").value} is chosen` : "";
    Object.assign($("replaced"), { textContent: `${before} is no longer served${now}.`, hidden: false });
  }
  const none = ["The store has no models. Copy a model folder into it."];
  showList("failures", models.length ? models.flatMap(notice) : none);
}

function notice({ name, state, error }) {
  if (!error) return state === "loading" ? `${name} is loading.` : [];
  const cause = error.startsWith(`${name}: `) ? error.slice(name.length + 2) : error;
  return `${name} failed to load${state === "ready" ? ", so its earlier copy serves" : ""}: ${cause}`;
}

// Describes the chosen model, and says whether it differs from the one described before.
function showModel() {
  const model = chosenModel(), before = described;
  described = model && JSON.stringify({ ...model, error: null });
  if (described === before) return false;
  const facts = model ? `${model.classes.length} classes, on ${model.provider}` : "";
  $("about").textContent = model?.description ? `${model.description} (${facts})` : facts;
  const notes = [model?.ambiguity, ...(model?.notes ?? [])].filter(Boolean);
  showList("notes", notes.map((note) => `Note: ${note}.`));
  for (const field of $("options").elements) {
    field.disabled = field.parentNode.hidden = Boolean(model) && !model.options.includes(field.name);
  }
  $("prompts").hidden = model?.task !== "prompted";
  if ($("prompts").hidden) prompts.reset();
  output.offerFor(model);
  viewer.forgetPixels();
  return true;
}

async function segment() {
  showModel();
  showCommand();
  const inForce = Object.entries(filled($("options"))).map((pair) => pair.join("="));
  $("in-force").textContent = inForce.length ? `: ${inForce.join(", ")}` : "";
  $("preview").hidden = true;
  $("download").disabled = !(photo && chosenModel());
  if (!photo || !chosenModel()) {
    viewer.clear();
    if (photo) $("status").textContent = `${photo.name} is waiting for a model.`;
    return;
  }
  const { points, boxes } = prompts.query(), withMask = Boolean($("prompts").hidden || points || boxes);
  $("download").disabled = !withMask;
  await viewer.show(photo, output.queryFor("mask", options()), withMask).catch((error) => {
    if (error.name !== "AbortError") $("download").disabled = true;
    throw error;
  });
  preview();
}

async function connect() {
  await listModels();
  await segment();
}

// Follows the store. It leaves errors alone, unless the model changed or the server is back.
async function poll() {
  if (polling || document.hidden || !$("login").hidden) return;
  polling = true;
  const isUp = await listModels().then(() => true, (error) => showList("failures", [error.message]));
  polling = false;
  if (showModel() || (isUp && waiting)) await attempt(segment)();
}

async function usePhoto(file, isPasted = false) {
  photo = file;
  prompts.reset();
  URL.revokeObjectURL($("pasted").href);
  Object.assign($("pasted"), { hidden: !isPasted, download: file.name, href: isPasted ? URL.createObjectURL(file) : "" });
  await segment();
  if (!chosenModel()) await connect();
}

async function useSample() {
  sample = new File([await (await call(SAMPLE)).blob()], "astronaut.jpg");
  await usePhoto(sample);
}

function useDropped({ files: [file], items }) {
  if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    throw new Error("That is a folder. Drop one photo, or run segserve segment on the folder.");
  }
  if (!file) throw new Error("That is no file. Save the photo, then drop it here.");
  return usePhoto(file);
}

// Browsers call every pasted picture image.png, and no such file exists.
function usePasted(file) {
  const named = new File([file], file.name.replace(/^image\./, `pasted-${Date.now()}.`), { type: file.type });
  return usePhoto(named, true);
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
$("pick").onclick = () => $("file").click();
$("file").onchange = () => {
  const [file] = $("file").files;
  $("file").value = "";
  if (file) attempt(usePhoto)(file);
};
$("sample").onclick = attempt(useSample);
document.ondragover = (event) => event.preventDefault();
document.ondrop = attempt((event) => (event.preventDefault(), useDropped(event.dataTransfer)));
document.onpaste = ({ clipboardData: { files } }) => void (files[0] && attempt(usePasted)(files[0]));
$("model").onchange = attempt(() => ((picked = $("model").value), ($("replaced").hidden = true), segment()));
$("options").onchange = attempt(segment);
$("options").onsubmit = $("output-options").onsubmit = (event) => event.preventDefault();
$("output-options").oninput = showCommand;
$("output").onchange = $("output-options").onchange = () => (showCommand(), preview());
prompts.listen(attempt(segment));
$("download").onclick = reportingTo("output-error", () => output.download(photo, options()));
$("copy").onclick = reportingTo("output-error", output.copyCommand);
$("opacity").oninput = window.onpageshow = showOpacity;
document.onvisibilitychange = poll;
setInterval(poll, POLL_MS);
showOpacity();
attempt(connect)();
