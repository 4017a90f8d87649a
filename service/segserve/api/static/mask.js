// A JSON mask from /segment, as pixels.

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

// Paints the canvas, and returns a function from fractions of it to the class there.
export function paint(canvas, { width, height, classes }) {
  const shrink = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  const across = (canvas.width = Math.ceil(width * shrink));
  const down = (canvas.height = Math.ceil(height * shrink));
  const image = new ImageData(across, down);
  const owners = new Int32Array(across * down).fill(-1);
  classes.forEach(({ rle, color }, index) => {
    const ends = runEnds(rle.counts), rgba = [...color, 255];
    // Runs go down the columns, and every second one is the class, starting with the second.
    const last = ends.at(ends.length % 2 ? -2 : -1) ?? 0;
    const stop = Math.min(across, Math.ceil(Math.ceil(last / height) * shrink));
    let run = 0;
    for (let x = Math.floor(Math.floor(ends[0] / height) * shrink); x < stop; x++) {
      const column = Math.floor(x / shrink) * height;
      for (let y = 0; y < down; y++) {
        while (ends[run] <= column + Math.min(height - 1, Math.floor(y / shrink))) run++;
        if (run % 2 && run < ends.length) {
          owners[y * across + x] = index;
          image.data.set(rgba, 4 * (y * across + x));
        }
      }
    }
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const cell = (fraction, cells) => Math.max(0, Math.min(cells - 1, Math.floor(fraction * cells)));
  return (x, y) => classes[owners[cell(y, down) * across + cell(x, across)]];
}
