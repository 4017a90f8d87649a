// A JSON mask from /segment, as pixels and as outlines.

const LONGEST_SIDE = 2048; // phones refuse a canvas as large as some photos

// COCO's compressed counts, as the offsets at which runs end: five bits a character.
function runEnds(counts) {
  const lengths = [];
  for (let at = 0; at < counts.length; ) {
    let value = 0, scale = 1, group;
    do {
      group = counts.charCodeAt(at++) - 48;
      value += (group & 31) * scale;
      scale *= 32;
    } while (group & 32);
    if (group & 16) value -= scale;
    lengths.push(lengths.length > 2 ? value + lengths.at(-2) : value);
  }
  let end = 0;
  return lengths.map((length) => (end += length));
}

// Paints the canvas, with earlier layers on top. Returns a function from fractions of it to the layer there.
export function paint(canvas, { width, height }, layers) {
  const shrink = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const across = (canvas.width = Math.ceil(width * shrink));
  const down = (canvas.height = Math.ceil(height * shrink));
  const image = new ImageData(across, down);
  const owners = new Int32Array(across * down).fill(-1);
  layers.forEach(({ rle, color }, index) => {
    const ends = runEnds(rle.counts), rgba = [...color, 255];
    // Runs go down the columns, and every second one is the class, starting with the second.
    const last = ends.at(ends.length % 2 ? -2 : -1) ?? 0;
    const stop = Math.min(across, Math.ceil(Math.ceil(last / height) * shrink));
    let run = 0;
    for (let x = Math.floor(Math.floor(ends[0] / height) * shrink); x < stop; x++) {
      const column = Math.floor(x / shrink) * height;
      for (let y = 0; y < down; y++) {
        while (ends[run] <= column + Math.min(height - 1, Math.floor(y / shrink))) run++;
        if (run % 2 && run < ends.length && owners[y * across + x] < 0) {
          owners[y * across + x] = index;
          image.data.set(rgba, 4 * (y * across + x));
        }
      }
    }
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const cell = (fraction, cells) => Math.max(0, Math.min(cells - 1, Math.floor(fraction * cells)));
  return (x, y) => layers[owners[cell(y, down) * across + cell(x, across)]];
}

// An SVG path along the edges of a mask's pixels.
export function outline({ size: [height], counts }) {
  // For each column, the rows at which the mask starts and stops, in turn.
  const columns = new Map(), ends = runEnds(counts);
  for (let run = 1; run < ends.length; run += 2) {
    for (let x = Math.floor(ends[run - 1] / height); x * height < ends[run]; x++) {
      if (!columns.has(x)) columns.set(x, []);
      columns.get(x).push(Math.max(0, ends[run - 1] - x * height), Math.min(height, ends[run] - x * height));
    }
  }
  // An edge runs between two columns wherever just one of them is in the mask.
  function between(x) {
    const rows = [...(columns.get(x - 1) ?? []), ...(columns.get(x) ?? [])].sort((a, b) => a - b);
    return rows.map((y, at) => (at % 2 && y > rows[at - 1] ? `M${x} ${rows[at - 1]}V${y}` : "")).join("");
  }
  let path = "";
  for (const [x, rows] of columns) {
    path += rows.map((y) => `M${x} ${y}h1`).join("") + between(x);
    if (!columns.has(x + 1)) path += between(x + 1);
  }
  return path;
}

// The hues of an instance overlay: a golden angle apart.
export function instanceColor(index) {
  const channel = (n, k = (n + ((index * 0.381966) % 1) * 6) % 6) => 1 - 0.8 * Math.max(0, Math.min(k, 4 - k, 1));
  return [5, 3, 1].map((n) => Math.round(255 * channel(n)));
}

// An image of the file's own transparency within the frame, as a CSS value. An overlay has none.
export async function transparency(photo, frame, isWhole) {
  const bitmap = await createImageBitmap(photo).catch(() => {});
  if (!bitmap || (isWhole && (bitmap.width !== frame.width || bitmap.height !== frame.height))) return "none";
  const shrink = Math.min(1, LONGEST_SIDE / Math.max(frame.width, frame.height));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(frame.width * shrink);
  canvas.height = Math.ceil(frame.height * shrink);
  const context = canvas.getContext("2d"), all = [0, 0, canvas.width, canvas.height];
  context.drawImage(bitmap, frame.left, frame.top, frame.width, frame.height, ...all);
  const fits = frame.left + frame.width <= bitmap.width && frame.top + frame.height <= bitmap.height;
  bitmap.close();
  if (!fits || !context.getImageData(...all).data.some((value, at) => at % 4 === 3 && value < 255)) return "none";
  return `url(${URL.createObjectURL(await new Promise((resolve) => canvas.toBlob(resolve)))})`;
}
