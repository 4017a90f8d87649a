// The chosen output, as a file to download and as a curl command that gives the same file.
import { SAMPLE, access, urlOf } from "./client.js";
import { $, filled, offer } from "./dom.js";

const FOR_PHOTOS = {
  "Instances (JSON, RLE)": { output: "instances", format: "json" },
  "Instances (PNG)": { output: "instances", format: "png" },
  "Mask (PNG)": { output: "mask", format: "png" },
  "Mask (TIFF)": { output: "mask", format: "tiff" },
  "Mask (JSON, RLE)": { output: "mask", format: "json" },
  "Mask (npy)": { output: "mask", format: "npy" },
  "Overlay (PNG)": { output: "overlay", format: "png" },
  "Overlay (JPEG)": { output: "overlay", format: "jpeg" },
  "Overlay (WebP)": { output: "overlay", format: "webp" },
  "Cut-out (PNG)": { output: "cutout", format: "png" },
  "Cut-out (JPEG)": { output: "cutout", format: "jpeg", background: "white" },
  "Cut-out (WebP)": { output: "cutout", format: "webp" },
  "Polygons (GeoJSON)": { output: "polygons" },
  "Regions (JSON)": { output: "regions" },
  "Confidence (PNG)": { output: "confidence", format: "png" },
  "Probabilities (TIFF)": { output: "probabilities", format: "tiff" },
  "Probabilities (npy)": { output: "probabilities", format: "npy" },
};
const BLURRED = { output: "cutout", background: "blur" };
const REPLACED = { output: "cutout", background: "green" };
const FOR_VIDEOS = {
  "Overlay (MP4)": { output: "overlay", format: "mp4" },
  "Overlay (WebM)": { output: "overlay", format: "webm" },
  "Blurred background (MP4)": { ...BLURRED, format: "mp4" },
  "New background (MP4)": { ...REPLACED, format: "mp4" },
  "Cut-out (WebM)": { output: "cutout", format: "webm" },
};
const FOR_CAMERA = { Overlay: { output: "overlay" }, "Blurred background": BLURRED, "New background": REPLACED };
const CHOICES = { photo: FOR_PHOTOS, video: FOR_VIDEOS, camera: FOR_CAMERA };
const WITH_LABELS = ["instances", "mask", "overlay", "cutout", "polygons", "regions"];
// The outputs that the page sends each of these options with.
const ONLY_FOR = {
  min_area: WITH_LABELS,
  connectivity: WITH_LABELS,
  threshold: ["cutout"],
  defringe: ["cutout"],
  size: ["probabilities", "confidence"],
  opacity: ["overlay"],
  background: ["cutout"],
  background_image: ["cutout"],
  simplify: ["polygons"],
  crs: ["polygons", "regions"],
};
const ENDINGS = { polygons: "geojson", regions: "json", jpeg: "jpg", tiff: "tif" };

let taken = [], choices = FOR_PHOTOS;

const choice = () => choices[$("output").value] ?? FOR_PHOTOS["Mask (PNG)"];
const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

// `medium` is photo, video or camera.
export function offerFor(model, medium) {
  taken = model?.options ?? [];
  choices = CHOICES[medium];
  const usable = ({ output, format }) =>
    model?.outputs.includes(output) && !(model.scores === "multilabel" && output === "mask" && format === "png");
  offer($("output"), Object.keys(choices).filter((label) => usable(choices[label])));
}

const applies = (name, output) => !(name in ONLY_FOR) || (ONLY_FOR[name].includes(output) && taken.includes(name));

// The query for an output, less the options that do not apply to it.
export function queryFor(output, options) {
  const query = Object.fromEntries(Object.entries(options).filter(([name]) => applies(name, output)));
  // min_area needs labels, which a soft cut-out lacks.
  if (query.min_area && applies("threshold", output)) query.threshold = 0.5;
  if (!query.min_area && !ONLY_FOR.crs.includes(output)) delete query.connectivity;
  if (query.background_image) delete query.background;
  return query;
}

// Shows the chosen output's own fields.
export function showFields() {
  const { output, background } = choice();
  for (const field of $("output-options").elements) {
    const isSettled = background === "blur" && field.name.startsWith("background");
    field.disabled = field.parentNode.hidden = isSettled || !applies(field.name, output);
  }
}

export const chosenQuery = (options) =>
  queryFor(choice().output, { ...options, ...choice(), opacity: $("opacity").value / 100, ...filled($("output-options")) });

// The result is named after its source, so that it can never take the source's place.
function nameFor(source) {
  const { output, format } = choice();
  const stem = (source?.name ?? "photo").replace(/\.[^.]*$/, "").replace(/[^\p{L}\p{N}-]+/gu, "_").slice(0, 60);
  return `${output}-${stem}.${ENDINGS[format ?? output] ?? format}`;
}

// With no file of the user's own, the command fetches the sample.
function commandFor(own, query, file) {
  const key = access.needsKey ? ' -H "X-API-Key: ${SEGSERVE_API_KEY:?set it to the API key}"' : "";
  const name = own?.name ?? "-", backdrop = query.background_image;
  // In a form, curl reads commas and semicolons as its own unless the name is in double quotes.
  const field = (key, path) => `-F ${quote(`${key}=@"${path.replace(/["\\]/g, "\\$&")}"`)}`;
  const body = backdrop ? `${field("image", name)} ${field("background_image", backdrop.name)}` : `--data-binary ${quote(`@${name}`)}`;
  // curl writes a refusal where the result would go, so the file gets its name only on success.
  return (
    `${own ? "" : `curl -fsS ${quote(SAMPLE)} | `}curl -sS --fail-with-body${key} ${body} ${quote(urlOf("segment", query))}` +
    ` -o ${file}.part && mv ${file}.part ${file} || { [ -f ${file}.part ] && head -c 2000 ${file}.part >&2 && rm ${file}.part; false; }`
  );
}

export function showCommand(source, options, isSample) {
  const own = isSample ? undefined : source, query = chosenQuery(options);
  const hardened = options.min_area && query.threshold ? "min_area gives the cut-out hard edges." : "";
  const unused = options.min_area && !query.min_area ? "min_area does not apply: this output has no labels." : hardened;
  const files = [own?.name, query.background_image?.name].filter(Boolean).join(" and ");
  const needs = [files && `in the folder that holds ${files}`, access.needsKey && "with the API key in SEGSERVE_API_KEY"].filter(Boolean);
  setCommand(commandFor(own, query, nameFor(source)), needs.length ? `Run it ${needs.join(", ")}.` : "", unused);
}

// Says why there is no command, where any would be refused.
export function showNoCommand(reason) {
  $("curl").dataset.reason = reason;
  setCommand("", "", "");
}

function setCommand(command, needs, unused) {
  $("needs").textContent = needs;
  $("unused").textContent = unused;
  $("copy").disabled = !command;
  if (command === $("curl").textContent) return;
  $("curl").textContent = command;
  $("output-error").hidden = true;
  tell("");
}

const tell = (text) => ($("done").textContent = text);

// `result` is a promise of the file's content.
export async function download(source, result) {
  const file = nameFor(source);
  tell(`Making ${file}…`);
  try {
    const link = Object.assign(document.createElement("a"), { download: file });
    link.href = URL.createObjectURL(await result);
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
    tell(`Downloaded ${file}.`);
  } catch (error) {
    tell("");
    throw error;
  }
}

export async function copyCommand() {
  getSelection().selectAllChildren($("curl"));
  // The clipboard API exists only on HTTPS and localhost, and may be denied even there.
  const written = await navigator.clipboard?.writeText($("curl").textContent).then(() => true, () => false);
  tell(written || document.execCommand("copy") ? "Copied." : "The command is selected; copy it by hand.");
}
