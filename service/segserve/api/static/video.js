// A video file's result, fetched whole and then played.
import { post } from "./client.js";
import { $, putOnStage, setFile } from "./dom.js";

export const isVideo = ({ type, name }) => type.startsWith("video/") || /\.(mp4|m4v|mov|webm|mkv|avi)$/i.test(name);

export function clear() {
  URL.revokeObjectURL($("player").src);
  $("player").removeAttribute("src");
  $("player").load();
}

// Returns the result's file.
export async function fetchResult(file, query, signal) {
  const tell = (bytes) => ($("status").textContent = `Segmenting… ${(bytes / 1e6).toFixed(1)} MB so far`);
  tell(0);
  try {
    const reply = await post(file, query, signal);
    const reader = reply.body.getReader(), chunks = [];
    for (let bytes = 0; ; ) {
      const { done, value } = await reader.read().catch(() => {
        throw new Error(`The server broke off. ${file.name} may be damaged; the server's log has the cause.`);
      });
      signal.throwIfAborted();
      if (done) return new Blob(chunks, { type: reply.headers.get("Content-Type") });
      chunks.push(value);
      bytes += value.length;
      tell(bytes);
    }
  } catch (error) {
    signal.throwIfAborted();
    $("status").textContent = file.name;
    throw error;
  }
}

export async function play(file, result, signal) {
  const player = $("player");
  $("status").textContent = file.name;
  await new Promise((resolve, reject) => {
    player.onloadedmetadata = resolve;
    player.onerror = () => reject(new Error("This browser cannot play that format. Download it, or choose another output."));
    setFile(player, result);
  });
  signal.throwIfAborted();
  $("status").textContent = `${file.name}, ${player.videoWidth} × ${player.videoHeight}`;
  putOnStage("player");
}
