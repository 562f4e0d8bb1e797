// What the tabs show. Words only ever become text nodes, so neither a visitor's nor the model's can be markup.

import { served } from "./server.js";
import { withUrl } from "./storage.js";

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, onclick, className = "quiet") {
  return Object.assign(element("button", className, label), { type: "button", onclick });
}

export function copyButton(text) {
  return button("Copy", async ({ target }) => {
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text());
    } else { // it is only for localhost and https
      const box = target.appendChild(element("textarea", "", text()));
      box.select();
      document.execCommand("copy");
    }
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

export function submitOnEnter(box, submit) {
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  });
}

function picture(id, alt) {
  const image = Object.assign(element("img", ""), { alt });
  withUrl(id, (url) => (image.src = url));
  return image;
}

export function fileView(file, remove) {
  const cross = remove && Object.assign(button("×", remove, ""), { ariaLabel: `Remove ${file.name}` });
  const title = (file.isVideo ? "Video: " : file.pages > 1 ? `${file.pages} pages: ` : "") + file.name;
  const caption = Object.assign(element("figcaption", "", title), { title });
  return element("figure", "file", file.copy && picture(file.copy.id, file.name), cross, caption);
}

function thoughtView(text) {
  const view = element("details", "thought", element("summary", "", "Thought"), element("p", "text", text));
  return Object.assign(view, { open: true, hidden: !text });
}

// BAGEL opens an answer with its thought.
export function splitThought(text) {
  const [, thought, rest] = text.match(/^\s*<think>(.*?)(?:<\/think>|$)(.*)$/s) ?? [text, "", text];
  return [thought.trim(), rest.trim()];
}

function drawnView(drawn) {
  const isDrawing = drawn.seed !== undefined;
  const label = isDrawing ? `seed ${drawn.seed}` : "marked picture";
  const open = Object.assign(element("a", "", picture(drawn.id, label)), { target: "_blank" });
  const download = Object.assign(element("a", "quiet", "Download"), { download: drawn.name });
  withUrl(drawn.id, (url) => (open.href = download.href = url));
  const edit = () => dispatchEvent(new CustomEvent("edit-picture", { detail: drawn }));
  const canEdit = isDrawing && served.abilities.includes("edit");
  const caption = element("figcaption", "row", isDrawing && label, download, canEdit && button("Edit picture", edit));
  return element("figure", "", thoughtView(splitThought(drawn.thought ?? "").join("\n").trim()), open, caption);
}

// `update` changes it in place while the reply grows, and is given the progress for as long as that lasts.
export function replyView(reply) {
  const [thought, text, note] = [thoughtView(""), element("p", "text answer"), element("p", "note")];
  const [bar, status] = [element("progress", ""), element("span", "")];
  const progressView = element("div", "progress", status, bar);
  const pictures = element("div", "pictures", ...reply.pictures.map(drawnView));
  const view = element("div", reply.failed ? "reply failed" : "reply", thought, pictures, text, progressView, note);
  view.update = (progress) => {
    const [thinking, answer] = splitThought(reply.text);
    setText(thought.lastChild, thinking);
    setText(text, answer);
    thought.hidden = !thinking;
    note.textContent = progress ? "" : reply.note;
    progressView.hidden = !progress;
    setText(status, progress?.words ?? "");
    if (progress?.share) bar.value = progress.share;
  };
  view.update();
  return view;
}

// Appending keeps what the visitor has selected.
function setText(node, text) {
  if (!text.startsWith(node.textContent)) node.textContent = text;
  else if (text !== node.textContent) node.append(text.slice(node.textContent.length));
}
