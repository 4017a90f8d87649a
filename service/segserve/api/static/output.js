// The chosen output, as a file to download and as a curl command that gives the same file.
import { SAMPLE, access, post, segmentUrl } from "./client.js";
import { $, filled, offer } from "./dom.js";

const CHOICES = {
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
  simplify: ["polygons"],
  crs: ["polygons", "regions"],
};
const ENDINGS = { polygons: "geojson", regions: "json", jpeg: "jpg", tiff: "tif" };

let taken = [], previewing;

const choice = () => CHOICES[$("output").value] ?? CHOICES["Mask (PNG)"];
const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

export function offerFor(model) {
  taken = model?.options ?? [];
  const usable = ({ output, format }) =>
    model?.outputs.includes(output) && !(model.scores === "multilabel" && output === "mask" && format === "png");
  offer($("output"), Object.keys(CHOICES).filter((label) => usable(CHOICES[label])));
}

const applies = (name, output) => !(name in ONLY_FOR) || (ONLY_FOR[name].includes(output) && taken.includes(name));

// The query for an output, less the options that do not apply to it.
export function queryFor(output, options) {
  const query = Object.fromEntries(Object.entries(options).filter(([name]) => applies(name, output)));
  // min_area needs labels, which a soft cut-out lacks.
  if (query.min_area && applies("threshold", output)) query.threshold = 0.5;
  if (!query.min_area && !ONLY_FOR.crs.includes(output)) delete query.connectivity;
  return query;
}

// The file is named after the photo, so that it can never take the photo's place.
function request(photo, options) {
  const { output, format } = choice(), opacity = $("opacity").value / 100;
  const query = queryFor(output, { ...options, ...choice(), opacity, ...filled($("output-options")) });
  const stem = (photo?.name ?? "photo").replace(/\.[^.]*$/, "").replace(/[^\p{L}\p{N}-]+/gu, "_").slice(0, 60);
  return { query, file: `${output}-${stem}.${ENDINGS[format ?? output] ?? format}` };
}

// The command fetches the sample, which the user has no copy of.
export function showCommand(photo, options, isSample) {
  const own = isSample ? undefined : photo, { query, file } = request(photo, options);
  const hardened = options.min_area && query.threshold ? "min_area gives the cut-out hard edges." : "";
  $("unused").textContent = options.min_area && !query.min_area ? "min_area does not apply: this output has no labels." : hardened;
  for (const field of $("output-options").elements) {
    field.parentNode.hidden = !applies(field.name, choice().output);
  }
  const key = access.needsKey ? ' -H "X-API-Key: ${SEGSERVE_API_KEY:?set it to the API key}"' : "";
  const [source, body] = own ? ["", quote(`@${own.name}`)] : [`curl -fsS ${quote(SAMPLE)} | `, "@-"];
  // curl writes a refusal where the result would go, so the file gets its name only on success.
  const command =
    `${source}curl -sS --fail-with-body${key} --data-binary ${body} ${quote(segmentUrl(query))} -o ${file}.part` +
    ` && mv ${file}.part ${file} || { [ -f ${file}.part ] && cat ${file}.part >&2 && rm ${file}.part; false; }`;
  if (command === $("curl").textContent) return;
  $("curl").textContent = command;
  const needs = [own && `in the folder that holds ${own.name}`, key && "with the API key in SEGSERVE_API_KEY"];
  $("needs").textContent = needs.some(Boolean) ? `Run it ${needs.filter(Boolean).join(", ")}.` : "";
  $("output-error").hidden = true;
  tell("");
}

// A cut-out has soft edges that the mask on the screen does not show.
export async function preview(photo, options) {
  previewing?.abort();
  $("preview").hidden = true;
  if (!photo || choice().output !== "cutout") return;
  const { signal } = (previewing = new AbortController());
  const picture = await (await post(photo, request(photo, options).query, signal)).blob();
  signal.throwIfAborted();
  URL.revokeObjectURL($("preview").src);
  Object.assign($("preview"), { src: URL.createObjectURL(picture), hidden: false });
}

function tell(text) {
  $("done").textContent = text;
  if (text) $("outcome").scrollIntoView({ block: "nearest" });
}

export async function download(photo, options) {
  const { query, file } = request(photo, options);
  tell(`Making ${file}…`);
  try {
    const reply = await post(photo, query);
    const link = Object.assign(document.createElement("a"), { download: file });
    link.href = URL.createObjectURL(await reply.blob());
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
