// The camera's frames, sent through /stream and drawn as they come back.
import { Unreachable, errorOf, openStream } from "./client.js";
import { $, putOnStage } from "./dom.js";

const LONGEST_SIDE = 960;
const JPEG_QUALITY = 0.85;
const UNANSWERED = 2; // One frame runs and one waits. The server would drop a third.
const RATE_MS = 1000;
const NO_CAMERA = {
  NotAllowedError: "The camera is blocked. Allow it for this site, in the browser's address bar.",
  NotFoundError: "No camera was found.",
  NotReadableError: "The camera cannot be started. Another program may be using it.",
};

// Returns a <video> that plays the camera.
export async function open() {
  if (!navigator.mediaDevices) throw new Error("A browser lends its camera only to a page on HTTPS or localhost.");
  const srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "user" } }).catch((error) => {
    throw new Error(NO_CAMERA[error.name] ?? `The camera cannot be started: ${error.message}`);
  });
  const camera = Object.assign(document.createElement("video"), { srcObject, muted: true, playsInline: true });
  await camera.play();
  return camera;
}

export const close = (camera) => camera.srcObject.getTracks().forEach((track) => track.stop());

// Runs until the signal aborts or something fails.
export async function stream(camera, query, signal) {
  $("status").textContent = "Connecting…";
  // A stream takes no backdrop, so its cut-outs come transparent and are put on the picture here.
  const file = query.background_image;
  const backdrop = file && (await createImageBitmap(file).catch(() => Promise.reject(new Error(`This browser cannot read ${file.name}.`))));
  signal.throwIfAborted();
  const socket = openStream({ ...query, format: file || query.background === "transparent" ? "png" : "jpeg" });
  const ended = new AbortController();
  try {
    await new Promise((_, fail) => {
      signal.addEventListener("abort", () => fail(signal.reason));
      camera.srcObject.getTracks()[0].onended = () => fail(new Error("The camera has stopped."));
      exchange(camera, socket, backdrop, ended.signal, fail);
    });
  } finally {
    ended.abort();
    socket.close();
    if (!signal.aborted) {
      putOnStage();
      $("status").textContent = "";
    }
  }
}

function exchange(camera, socket, backdrop, ended, fail) {
  const frame = document.createElement("canvas"), tellRate = rateMeter();
  let unanswered = 0, drawn = Promise.resolve();

  function sendFrame() {
    if (socket.readyState !== WebSocket.OPEN || unanswered >= UNANSWERED || document.hidden) return;
    unanswered++;
    const shrink = Math.min(1, LONGEST_SIDE / Math.max(camera.videoWidth, camera.videoHeight));
    frame.width = Math.round(camera.videoWidth * shrink);
    frame.height = Math.round(camera.videoHeight * shrink);
    frame.getContext("2d").drawImage(camera, 0, 0, frame.width, frame.height);
    frame.toBlob((jpeg) => socket.readyState === WebSocket.OPEN && socket.send(jpeg), "image/jpeg", JPEG_QUALITY);
  }

  async function onReply(data) {
    if (typeof data === "string") {
      const problem = JSON.parse(data);
      if (problem.code !== "frame_dropped") throw errorOf(problem);
    } else {
      const picture = await createImageBitmap(data);
      if (!ended.aborted) {
        draw(picture, backdrop);
        tellRate();
      }
      picture.close();
    }
    unanswered--;
  }

  const timer = setInterval(sendFrame, 1000 / (camera.srcObject.getTracks()[0].getSettings().frameRate || 30));
  ended.onabort = () => clearInterval(timer);
  // Replies are handled in turn, so a refusal is read before the close that follows it.
  const inTurn = (action) => (drawn = drawn.then(action).catch(fail));
  socket.onmessage = ({ data }) => inTurn(() => onReply(data));
  socket.onclose = () => inTurn(() => fail(new Unreachable("The stream was closed. A proxy must let WebSockets through.")));
}

function draw(picture, backdrop) {
  const { width, height } = picture, context = Object.assign($("live"), { width, height }).getContext("2d");
  if (backdrop) {
    const cover = Math.max(width / backdrop.width, height / backdrop.height);
    const across = cover * backdrop.width, down = cover * backdrop.height;
    context.drawImage(backdrop, (width - across) / 2, (height - down) / 2, across, down);
  }
  context.drawImage(picture, 0, 0);
  putOnStage("live");
}

// Returns a function to call for each frame that is shown.
function rateMeter() {
  let since = performance.now(), frames = 0;
  return () => {
    frames++;
    const elapsed = performance.now() - since;
    if (elapsed < RATE_MS) return;
    $("status").textContent = `${$("live").width} × ${$("live").height}, ${((1000 * frames) / elapsed).toFixed(1)} frames a second`;
    since = performance.now();
    frames = 0;
  };
}
