// The points and boxes that a prompted model is given, and the gestures that make them.
import { $, element } from "./dom.js";

const LEAST_DRAG = 6; // A finger moves a few pixels in a tap.
let marks = [], frame, start;

// Each mark is { name, values }: an option of /segment, and its numbers in the photo's pixels.
export function query() {
  const lists = Object.groupBy(marks, ({ name }) => name);
  return Object.fromEntries(Object.entries(lists).map(([name, own]) => [name, own.flatMap((m) => m.values).join()]));
}

export function reset() {
  marks = [];
  draw();
}

// The part of the photo that is on the screen.
export function setFrame(shown) {
  frame = shown;
  draw();
}

function draw(dragged = []) {
  $("undo").disabled = !marks.length;
  const share = (value, side) => `${(100 * value) / side}%`;
  $("marks").replaceChildren(
    ...[...marks, ...dragged].map(({ name, values: [x, y, width, height] }) => {
      const mark = Object.assign(element("i"), { className: name });
      Object.assign(mark.style, { left: share(x - frame.left, frame.width), top: share(y - frame.top, frame.height) });
      if (width) Object.assign(mark.style, { width: share(width, frame.width), height: share(height, frame.height) });
      return mark;
    }),
  );
}

function place({ clientX, clientY }) {
  const { left, top, width, height } = $("mask").getBoundingClientRect();
  const pixel = (share, side) => Math.max(0, Math.min(side - 1, Math.floor(share * side)));
  return [
    frame.left + pixel((clientX - left) / width, frame.width),
    frame.top + pixel((clientY - top) / height, frame.height),
  ];
}

function markOf(end) {
  if (Math.hypot(end.clientX - start.clientX, end.clientY - start.clientY) < LEAST_DRAG) {
    const negative = $("negative").checked || end.shiftKey || end.altKey || end.ctrlKey || end.metaKey;
    return { name: negative ? "negative_points" : "points", values: place(start) };
  }
  const [a, b] = [place(start), place(end)], sides = [0, 1];
  const values = [...sides.map((i) => Math.min(a[i], b[i])), ...sides.map((i) => Math.abs(a[i] - b[i]) + 1)];
  return { name: "boxes", values };
}

export function listen(changed) {
  const on = (type, action) => $("mask").addEventListener(type, action);
  on("pointerdown", (event) => {
    if ($("prompts").hidden || event.button || !event.isPrimary) return;
    $("mask").setPointerCapture((start = event).pointerId);
  });
  on("pointermove", (event) => start?.pointerId === event.pointerId && draw([markOf(event)]));
  on("pointercancel", () => ((start = undefined), draw()));
  on("pointerup", (event) => {
    if (start?.pointerId !== event.pointerId) return;
    marks.push(markOf(event));
    start = undefined;
    draw();
    changed();
  });
  $("undo").onclick = () => (marks.pop(), draw(), changed());
}
