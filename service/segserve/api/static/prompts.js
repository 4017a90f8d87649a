// The points and boxes that a prompted model is given, and the gestures and keys that make them.
import { $, element } from "./dom.js";

export const NAMES = ["points", "negative_points", "boxes", "grid"];
const EVERYTHING = { name: "grid", values: [16] };
const LEAST_DRAG = 6; // A finger moves a few pixels in a tap.
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const STEPS_ACROSS = 50;

// A mark is { name, values }: an option of /segment, and its numbers in the photo's pixels.
// The history has the list of marks after each step, so that any step can be undone.
let history = [[]], acceptedSteps = 1, taken = [], changed;
// The part of the photo on the screen, the press that began a drag, a box's first corner, and the keyboard's place.
let frame, press, corner, aim;

const marks = () => history.at(-1);

export function query() {
  const lists = {};
  for (const { name, values } of marks()) lists[name] = [...(lists[name] ?? []), ...values];
  return Object.fromEntries(Object.entries(lists).map(([name, values]) => [name, values.join()]));
}

export const areNeeded = () => taken.includes("points");
export const areMissing = () => areNeeded() && marks().every(({ name }) => name === "negative_points");

export function reset() {
  history = [[]];
  acceptedSteps = 1;
  aim = undefined;
  putToolsDown();
}

// Offers the prompts that are among a model's options. Marks stay only if it takes them all.
export function offerFor(options) {
  taken = options;
  $("prompts").hidden = !areNeeded();
  $("box").parentNode.hidden = $("how-box").hidden = !taken.includes("boxes");
  $("negative").parentNode.hidden = !taken.includes("negative_points");
  $("everything").hidden = !taken.includes("grid");
  $("picture").classList.toggle("clickable", areNeeded());
  $("mask").tabIndex = areNeeded() ? 0 : -1;
  $("mask").setAttribute("role", areNeeded() ? "application" : "img");
  if (history.flat().some(({ name }) => !taken.includes(name))) reset();
  putToolsDown();
}

export function setFrame(shown) {
  frame = shown;
  draw();
}

export const accept = () => (acceptedSteps = history.length);

// Takes back the steps since the last answer, which would spoil every later prompt. Says whether there were any.
export function takeBack() {
  const steps = history.splice(acceptedSteps);
  draw();
  return steps.length > 0;
}

// "Leave out" and "Box" each hold for one mark.
function putToolsDown() {
  $("negative").checked = $("box").checked = false;
  press = corner = undefined;
  draw();
}

function draw(dragged) {
  $("everything").disabled = !frame;
  $("undo").disabled = history.length === 1;
  $("clear").disabled = !marks().length;
  $("mask").classList.toggle("boxing", $("box").checked);
  const pending = [dragged, corner && { name: "corner", values: corner }, aim && { name: "aim", values: aim }];
  const shown = frame ? [...marks(), ...pending].filter((mark) => mark && mark !== EVERYTHING) : [];
  const share = (value, side) => `${(100 * value) / side}%`;
  $("marks").replaceChildren(
    ...shown.map(({ name, values: [x, y, width, height] }) => {
      const mark = Object.assign(element("i"), { className: name }), toCentre = width ? 0 : 0.5;
      mark.style.left = share(x + toCentre - frame.left, frame.width);
      mark.style.top = share(y + toCentre - frame.top, frame.height);
      if (width) Object.assign(mark.style, { width: share(width, frame.width), height: share(height, frame.height) });
      return mark;
    }),
  );
}

function step(list) {
  history.push(list);
  putToolsDown();
  changed();
}

const add = (mark) => step([...marks().filter((each) => each !== EVERYTHING), mark]);

function undo() {
  if (history.length === 1) return;
  history.pop();
  acceptedSteps = Math.min(acceptedSteps, history.length);
  putToolsDown();
  changed();
}

// The photo's pixel at these shares of the frame's sides.
function pixelAt(across, down) {
  const pixel = (share, side) => Math.max(0, Math.min(side - 1, Math.floor(share * side)));
  return [frame.left + pixel(across, frame.width), frame.top + pixel(down, frame.height)];
}

function place({ clientX, clientY }) {
  const { left, top, width, height } = $("mask").getBoundingClientRect();
  return pixelAt((clientX - left) / width, (clientY - top) / height);
}

const areNear = ([x, y], [otherX, otherY]) => (Math.hypot(x - otherX, y - otherY) * $("mask").clientWidth) / frame.width < LEAST_DRAG;

function boxOf([x, y], [otherX, otherY]) {
  const values = [Math.min(x, otherX), Math.min(y, otherY), Math.abs(x - otherX) + 1, Math.abs(y - otherY) + 1];
  return { name: "boxes", values };
}

// The second half of a double click adds nothing.
function click(at, { shiftKey, altKey, ctrlKey, metaKey }) {
  if ($("box").checked) {
    if (corner && !areNear(corner, at)) return add(boxOf(corner, at));
    corner = at;
    return draw();
  }
  const last = marks().at(-1);
  if (last?.name.endsWith("points") && areNear(last.values, at)) return;
  const isNegative = $("negative").checked || shiftKey || altKey || ctrlKey || metaKey;
  add({ name: isNegative ? "negative_points" : "points", values: at });
}

const isDrag = ({ clientX, clientY }) => Math.hypot(clientX - press.clientX, clientY - press.clientY) >= LEAST_DRAG;

// A finger's drag scrolls the page, unless Box is ticked.
function draggedBox(event) {
  const draws = taken.includes("boxes") && (event.pointerType === "mouse" || $("box").checked);
  return draws && isDrag(event) ? boxOf(place(press), place(event)) : undefined;
}

function release(event) {
  const box = draggedBox(event), at = isDrag(event) ? undefined : place(press);
  press = undefined;
  draw();
  if (box) add(box);
  else if (at) click(at, event);
}

function pressKey(event) {
  const arrow = ARROWS[event.key];
  if (!areNeeded() || !(arrow || ["Enter", " "].includes(event.key))) return;
  event.preventDefault();
  aim ??= pixelAt(0.5, 0.5);
  if (!arrow) return click(aim, event);
  const stride = Math.ceil(Math.max(frame.width, frame.height) / STEPS_ACROSS);
  const [x, y] = aim.map((value, axis) => value + 0.5 + stride * arrow[axis]);
  aim = pixelAt((x - frame.left) / frame.width, (y - frame.top) / frame.height);
  draw();
}

export function listen(onChange) {
  changed = onChange;
  const on = (type, action) => $("mask").addEventListener(type, action);
  const isPressed = ({ pointerId }) => press?.pointerId === pointerId;
  on("pointerdown", (event) => {
    if (!areNeeded() || event.button || !event.isPrimary) return;
    press = event;
    aim = undefined;
    $("mask").setPointerCapture(event.pointerId);
  });
  on("pointermove", (event) => isPressed(event) && draw(draggedBox(event)));
  on("pointerup", (event) => isPressed(event) && release(event));
  on("pointercancel", () => {
    press = undefined;
    draw();
  });
  on("keydown", pressKey);
  on("blur", () => {
    aim = undefined;
    draw();
  });
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input:not([type]), [type=password]");
    if (event.key !== "z" || !(event.ctrlKey || event.metaKey) || isTyping || !areNeeded()) return;
    event.preventDefault();
    undo();
  });
  $("box").onchange = () => {
    corner = undefined;
    draw();
  };
  $("undo").onclick = undo;
  $("clear").onclick = () => step([]);
  $("everything").onclick = () => marks().includes(EVERYTHING) || step([EVERYTHING]);
}
