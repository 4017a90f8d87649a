// The chosen output, as a file to download and as a curl command that gives the same file.
import { SAMPLE, access, post, segmentUrl } from "./client.js";
import { $, filled, offer } from "./dom.js";

const CHOICES = {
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
// The server refuses each of these options with any other output.
const ONLY_FOR = {
  min_area: ["mask", "overlay", "polygons", "regions"],
  connectivity: ["mask", "overlay", "polygons", "regions"],
  opacity: ["overlay"],
  background: ["cutout"],
  simplify: ["polygons"],
  crs: ["polygons", "regions"],
};
const ENDINGS = { polygons: "geojson", regions: "json", jpeg: "jpg", tiff: "tif" };

const choice = () => CHOICES[$("output").value] ?? CHOICES["Mask (PNG)"];
const quote = (text) => `'${String(text).replaceAll("'", "'\\''")}'`;

export function offerFor(model) {
  const usable = ({ output, format }) =>
    model?.outputs.includes(output) && !(model.scores === "multilabel" && output === "mask" && format === "png");
  offer($("output"), Object.keys(CHOICES).filter((label) => usable(CHOICES[label])));
}

// The query for an output, less the options that do not apply to it.
export function queryFor(output, options) {
  const applies = ([name]) => ONLY_FOR[name]?.includes(output) ?? true;
  const query = Object.fromEntries(Object.entries(options).filter(applies));
  if (!query.min_area && !ONLY_FOR.crs.includes(output)) delete query.connectivity;
  return query;
}

function request(options) {
  const { output, format } = choice(), opacity = $("opacity").value / 100;
  const query = queryFor(output, { ...options, ...choice(), opacity, ...filled($("output-options")) });
  return { query, file: `${output}.${ENDINGS[format ?? output] ?? format}` };
}

// With no `photo`, the command fetches the sample, which the user has no copy of.
export function showCommand(photo, options) {
  for (const field of $("output-options").elements) {
    field.parentNode.hidden = !ONLY_FOR[field.name].includes(choice().output);
  }
  const { query, file } = request(options);
  const key = access.needsKey ? ' -H "X-API-Key: ${SEGSERVE_API_KEY:?set it to the API key}"' : "";
  const [source, body] = photo ? ["", quote(`@${photo.name}`)] : [`curl -fsS ${quote(SAMPLE)} | `, "@-"];
  const command = `${source}curl -fsS${key} --data-binary ${body} ${quote(segmentUrl(query))} -o ${file}`;
  if (command === $("curl").textContent) return;
  $("curl").textContent = command;
  const needs = [photo && `in the folder that holds ${photo.name}`, key && "with the API key in SEGSERVE_API_KEY"];
  $("needs").textContent = needs.some(Boolean) ? `Run it ${needs.filter(Boolean).join(", ")}.` : "";
  $("output-error").hidden = true;
  tell("");
}

function tell(text) {
  $("done").textContent = text;
  if (text) $("outcome").scrollIntoView({ block: "nearest" });
}

export async function download(photo, options) {
  const { query, file } = request(options);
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
