// Requests to the server. Whatever goes wrong becomes an Error whose message a visitor can act on.

import { fileOf, keepFile } from "./storage.js";

const MIB = 2 ** 20;
const ROOM_FOR_WORDS = 2 ** 16;
const UNREACHABLE = "The server cannot be reached. Your work is kept, so try again when it is back.";
const HOME = location.origin + location.pathname; // without a password in the address, which fetch would refuse

export const served = {}; // the model's name, adapters, abilities and limits

async function request(route, options) {
  const response = await fetch(new URL(`page/${route}`, HOME), options).catch(connectionLost);
  if (response.ok) return response;
  const proxys = { message: `The server answered with the status ${response.status}.` };
  throw refusal((await response.json().catch(() => null))?.error ?? proxys);
}

function connectionLost() {
  throw Object.assign(new Error(UNREACHABLE), { mayPass: true });
}

function refusal({ message, param, code }) {
  const remedy = code === "context_length_exceeded" ? " Undo some messages, or clear the chat." : "";
  return Object.assign(new Error(message + remedy), { param, mayPass: code === "queue_full" });
}

export async function askWhatIsServed() {
  Object.assign(served, await (await request("model")).json());
}

// The parts of `fields.messages` name their files by id. The answer is lines of JSON, of which the last has `done`.
export async function* post(route, fields, ids, signal) {
  const body = new FormData();
  body.append("request", new Blob([JSON.stringify(fields)]));
  for (const [id, name] of ids) {
    const blob = await fileOf(id);
    if (!blob) throw new Error(`${name} is no longer in this browser. Attach it again.`);
    body.append(id, blob, name);
  }
  if (total([...body.values()], "size") > served.max_bytes) {
    throw new Error(`All this is over the server's limit of ${served.max_bytes / MIB} MiB. Undo some, or clear the chat.`);
  }
  const response = await request(route, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ; ) {
    const { value, done } = await reader.read().catch(connectionLost);
    if (done) connectionLost();
    const lines = value.split("\n");
    lines[0] = unread + lines[0];
    unread = lines.pop();
    for (const news of lines.map((line) => JSON.parse(line))) {
      if (news.error) throw refusal(news.error);
      yield news;
      if (news.done) return;
    }
  }
}

export function keepPicture(base64, type) {
  const blob = new Blob([Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0))], { type });
  return { id: keepFile(blob), size: blob.size };
}

export function isVideo(file) {
  return file.type.startsWith("video/") || new RegExp(`\\.(${served.video_suffixes})$`, "i").test(file.name);
}

export function checkSize(file) {
  if (file.size > served.max_bytes - ROOM_FOR_WORDS) {
    const size = (file.size / MIB).toFixed(1);
    throw new Error(`${file.name} is too large: it has ${size} MiB, and this server's limit is ${served.max_bytes / MIB}.`);
  }
}

// The server's reader decides what is a picture. It sends back the first page or frame in a form that every browser can show.
export async function readOnServer(file) {
  const { messages, ids } = asMessages([{ role: "user", files: [file] }]);
  for await (const { done, copy, pixels, pages } of post("read", { messages }, ids)) {
    if (done) return { pixels, pages, copy: keepPicture(copy, "image/jpeg") };
  }
}

// From turns with a `role`, `files` and `text`. Once a conversation's photos pass a limit, their copies are sent.
export function asMessages(turns) {
  const files = turns.flatMap((turn) => turn.files ?? []);
  const fits = total(files, "size") < served.max_bytes - ROOM_FOR_WORDS && total(files, "pixels") <= served.max_pixels;
  const ids = new Map();
  function part(file) {
    const { id } = fits || file.pages > 1 || file.isVideo ? file : (file.copy ?? file);
    const type = file.isVideo ? "video_url" : "image_url";
    ids.set(id, file.name);
    return { type, [type]: { url: id } };
  }
  const messages = turns.map(({ role, files = [], text }) => {
    const words = text?.trim() ? [{ type: "text", text }] : [];
    return { role, content: role === "user" ? [...files.map(part), ...words] : [...words, ...files.map(part)] };
  });
  return { messages: messages.filter((message) => message.content.length), ids };
}

function total(items, key) {
  return items.reduce((sum, item) => sum + (item[key] ?? 0), 0);
}
