// The try-it page: what the user has chosen, and what each event does to it.
import { SAMPLE, access, call } from "./client.js";
import { $, filled, offer, reportingTo, showList } from "./dom.js";
import * as output from "./output.js";
import * as viewer from "./viewer.js";

const POLL_MS = 2000;
let models = [], picked, photo, sample, described, polling = false;

const chosenModel = () => models.find(({ name }) => name === $("model").value);
const options = () => ({ ...(chosenModel() && { model: $("model").value }), ...filled($("options")) });
const showCommand = () => output.showCommand(photo === sample ? undefined : photo, options());
const attempt = (action) => reportingTo("error", action);

async function listModels() {
  const listed = await (await call("models")).json();
  models = listed.models;
  $("login").hidden = true;
  const ready = models.filter(({ state }) => state === "ready");
  const names = ready.map(({ name }) => name);
  offer($("model"), names, picked ?? listed.default);
  const none = ["The store has no models. Copy a model folder into it."];
  showList("failures", models.length ? models.flatMap(notice) : none);
}

function notice({ name, state, error }) {
  if (!error) return state === "loading" ? `${name} is loading.` : [];
  return `${name} failed to load${state === "ready" ? ", so its earlier copy serves" : ""}. ${error}`;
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
  output.offerFor(model);
  viewer.forgetPixels();
  return true;
}

async function segment() {
  showModel();
  showCommand();
  $("download").disabled = !(photo && chosenModel());
  if (photo && chosenModel()) return viewer.show(photo, output.queryFor("mask", options()));
  viewer.clear();
  if (photo) $("status").textContent = `${photo.name} is waiting for a model.`;
}

async function connect() {
  await listModels();
  await segment();
}

// Follows the store. It leaves errors alone, unless a change of model means a new result.
async function poll() {
  if (polling || document.hidden || !$("login").hidden) return;
  polling = true;
  await listModels().catch((error) => showList("failures", [error.message]));
  polling = false;
  if (showModel()) await attempt(segment)();
}

async function usePhoto(file) {
  photo = file;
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
document.onpaste = ({ clipboardData: { files } }) => void (files[0] && attempt(usePhoto)(files[0]));
$("model").onchange = attempt(() => ((picked = $("model").value), segment()));
$("options").onchange = attempt(segment);
$("options").onsubmit = $("output-options").onsubmit = (event) => event.preventDefault();
$("output").onchange = $("output-options").oninput = $("output-options").onchange = showCommand;
$("download").onclick = reportingTo("output-error", () => output.download(photo, options()));
$("copy").onclick = reportingTo("output-error", output.copyCommand);
$("opacity").oninput = window.onpageshow = showOpacity;
document.onvisibilitychange = poll;
setInterval(poll, POLL_MS);
showOpacity();
attempt(connect)();
