// The visitor's work, kept in the browser. Words go to localStorage, which is written at once, so that a reload at
// any moment loses nothing. Files go to IndexedDB, and the words name them by their ids.

const PREFIX = "mm-models ";
const blobs = new Map(); // also where the browser stores nothing
const urls = new Map();
let scope, database;

export function openStorage(model) {
  scope = `${PREFIX}${location.pathname} ${model} `;
  database = new Promise((resolve, reject) => {
    const opening = indexedDB.open(scope);
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = () => reject(opening.error);
  });
  deleteUnusedFiles();
}

function cannotKeep() {
  document.querySelector("#trouble").textContent =
    "This browser's storage is full or switched off, so a reload may lose your work.";
}

export function load(name, otherwise) {
  try {
    return JSON.parse(localStorage.getItem(scope + name)) ?? otherwise;
  } catch {
    return otherwise;
  }
}

export function save(name, value) {
  try {
    localStorage.setItem(scope + name, JSON.stringify(value));
  } catch {
    cannotKeep();
  }
}

export function whenAnotherWindowSaves(name, listener) {
  addEventListener("storage", (event) => event.key === scope + name && listener());
}

async function withFiles(mode, use) {
  const transaction = (await database).transaction("files", mode);
  const request = use(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export function keepFile(blob) {
  const id = `file-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
  blobs.set(id, blob);
  withFiles("readwrite", (files) => files.put(blob, id)).catch(cannotKeep);
  return id;
}

export async function fileOf(id) {
  return blobs.get(id) ?? (await withFiles("readonly", (files) => files.get(id)).catch(cannotKeep));
}

// At once if it can, so that a picture that is shown anew keeps its size, and nothing jumps.
export async function withUrl(id, use) {
  const blob = urls.has(id) || (await fileOf(id));
  if (blob && !urls.has(id)) urls.set(id, URL.createObjectURL(blob));
  if (blob) use(urls.get(id));
}

export async function deleteUnusedFiles() {
  try {
    const ids = await withFiles("readonly", (files) => files.getAllKeys());
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(scope));
    const words = keys.map((key) => localStorage.getItem(key)).join();
    for (const id of ids.filter((id) => !words.includes(id))) await withFiles("readwrite", (files) => files.delete(id));
  } catch {
    cannotKeep();
  }
}
